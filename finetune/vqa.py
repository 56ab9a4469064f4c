"""Finetune a model to answer questions.

accelerate launch finetune/vqa.py --init runs/cc/model --data.questions FILE --data.annotations FILE ...
"""

import sys

from vlp.cli import main

if __name__ == "__main__":
    main(["finetune", "vqa", *sys.argv[1:]])
