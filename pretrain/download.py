"""Fetch the images of a Conceptual Captions file into shards.

python pretrain/download.py Train_GCC-training.tsv --output cc3m
"""

import sys

from vlp.cli import main

if __name__ == "__main__":
    main(["download", *sys.argv[1:]])
