"""Caption-guided saliency (Ramanishka et al. 2017): where in a picture, and when in a clip, a model finds each word.

It needs no head and no training. `probes.py` shows the model one visual token at a time and measures each word's loss,
`inference.py` turns those losses into heat maps, and `evaluation.py` scores the maps against boxes.
"""
