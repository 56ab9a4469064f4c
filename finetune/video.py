"""Finetune a model to describe clips.

accelerate launch finetune/video.py --init runs/coco/model --data.annotations FILE --data.videos DIR
"""

import sys

from vlp.cli import main

if __name__ == "__main__":
    main(["finetune", "video", *sys.argv[1:]])
