"""Score each checkpoint of a pretraining run as a captioner, with no finetuning, and print a line of JSON for each.

python pretrain/zero_shot.py --model runs/cc --data.annotations FILE --data.images DIR
"""

import sys

from vlp.cli import main

if __name__ == "__main__":
    main(["evaluate", "coco", "--every_checkpoint", *sys.argv[1:]])
