"""Models for use without vlp: `vlp export` and `vlp push`.

`folder.py` reads a model, has one of two writers fill a folder, and moves that into place. `stock.py` writes the stock
classes of transformers, which `git.py` and `idefics3.py` build from our weights. `onnx.py` writes the modules of
`graphs.py`, and `onnx_example.py` is the program that runs them. Each writer then runs what it wrote, and `check.py`
compares the result with the model's own. `card.py` gives a model card its base models and its usage example, and
`hub.py` uploads a folder with that card.
"""
