"""This package generates the built-in data: coloured shapes that are drawn from a seed, so the ground truth is known.

scene.py places and draws the shapes. language.py captions a scene, and questions.py asks about it. motion.py makes
short clips, and stories.py makes long ones with timed events. `Shapes` in samples.py is a data set of any one kind.
"""
