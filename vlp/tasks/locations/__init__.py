"""Location and time tokens, which grounding and events share.

A box or a span of time is written as one token for each of its edges (`tokens.py`). `layers.py` computes those tokens'
embeddings and probabilities for each image, and `head.py` joins them to the unified model's vocabulary. `decoding.py`
has what the two tasks' programs share when they choose an edge.
"""
