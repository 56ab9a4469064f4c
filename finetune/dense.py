"""Finetune a model to find and describe the events of long videos.

accelerate launch finetune/dense.py --init runs/video/model --data.annotations FILE --data.videos DIR
"""

import sys

from vlp.cli import main

if __name__ == "__main__":
    main(["finetune", "dense", *sys.argv[1:]])
