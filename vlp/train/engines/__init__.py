"""The engines, which take optimiser steps over any number of ranks.

`base.py` has the `Engine` that the loop calls. `deepspeed.py` is pretraining's, with ZeRO 1 or 2, and `accelerate.py`
is finetuning's, with plain data parallelism. Both save whole fp32 tensors by parameter name, so a checkpoint does not
depend on the engine or on the number of ranks.
"""
