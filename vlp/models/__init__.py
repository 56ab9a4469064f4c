"""The networks, as plain `nn.Module`s that hold the mathematics and nothing else.

Begin with `unified.py`. There a `VisionEncoder` turns pixels into features, and a `Projector` turns those into visual
tokens, the *prefix*. A `LanguageModel` (`language/`) reads the prefix and the text together, and the `LMHead` predicts
tokens. `masks.py` says which token may attend to which, `attention.py` applies that, and `kv_cache.py` keeps the keys
and values during generation.

`config.py` has a user's flags, and `spec.py` the sizes that a stored model is built from. `build.py` makes a network
from either, and `convert/` maps published weights to our names. A task adds a `Head` of its own (`heads.py`).
`classic/` has the published baselines, which share the vision encoder and the LM head. The fast paths are in
`vlp.kernels`.
"""
