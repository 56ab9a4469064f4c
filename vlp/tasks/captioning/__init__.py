"""Captioning images and clips. It is trained by plain language modelling, or by self-critical training.

`inference.py` writes captions, steered or not, and `evaluation.py` scores them; `clipscore.py` does that with CLIP.
Three additions can be trained beside the captions: `styles.py`, `novel_objects.py`, and the interpretive loss of
`topics.py`. `head.py` stores what they leave in a model.
"""
