"""Finetune a model to give phrases their boxes.

accelerate launch finetune/ground.py --init runs/coco/model --data.annotations ENTITIES --data.images DIR
"""

import sys

from vlp.cli import main

if __name__ == "__main__":
    main(["finetune", "ground", *sys.argv[1:]])
