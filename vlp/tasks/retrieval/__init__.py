"""Retrieval: finding images by a sentence, through a joint embedding of images and texts.

`head.py` has that embedding, and `objective.py` the contrastive loss that trains it beside language modelling.
`inference.py` embeds images and texts, and keeps an index of a folder.
"""
