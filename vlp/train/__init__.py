"""Training: one loop for every recipe, its two engines, and the folder that a run writes.

Start at `fit` in `loop.py`. Before calling it, a recipe reads its settings (`run_config.py`, `config.py`), claims its
output folder (`run.py`), and gets a model and a loader (`setup.py`, `calibration.py`, `contrastive.py`). The loop then
takes each step through an engine (`engines/`) with AdamW (`optimizer.py`). Between steps it checks for faults
(`guards.py`), logs (`logging.py`), saves (`checkpoints.py`), and stops if it is asked to (`preemption.py`). Afterwards
the recipe writes its predictions, scores and report (`results.py`), and what `vlp compare` reads (`summary.py`).
"""
