"""python pretrain/zero_shot.py --model runs/cc --data.annotations FILE --data.images DIR

Scores each of a pretraining run's checkpoints as a captioner, with no finetuning: a line of JSON for each.
"""

import sys

from vlp.cli import main

if __name__ == "__main__":
    main(["evaluate", "coco", "--every_checkpoint", *sys.argv[1:]])
