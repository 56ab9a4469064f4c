"""Objectives: modules that take a batch and return summed losses.

`objective.py` has the base class, which is all that the training loop knows of a task. The two objectives that several
tasks share are here too: `language_modelling.py` and `self_critical.py`. The others are with their tasks, in
`vlp.tasks`.
"""
