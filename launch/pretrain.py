"""deepspeed launch/pretrain.py --config base --data.shards 'cc3m/{00000..00331}.tar' --output runs/cc"""

import sys

from vlp.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
