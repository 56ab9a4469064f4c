"""Finetune a model to caption images.

accelerate launch finetune/coco.py --init runs/cc/model --data.annotations FILE --data.images DIR
"""

import sys

from vlp.cli import main

if __name__ == "__main__":
    main(["finetune", "coco", *sys.argv[1:]])
