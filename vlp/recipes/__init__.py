"""The recipes, which only assemble: each hands data, a model, an objective and an evaluation to the one training loop.

`pretrain.py` is pretraining. `finetune.py` has what all finetuning does, and the `Recipe` that sets one kind apart. The
others are one such recipe each, with its `Data` and `Config` flags: `coco.py` (captions), `video.py`, `vqa.py`,
`dense.py` (events) and `ground.py` (boxes). What a recipe assembles is in `vlp.tasks`.
"""
