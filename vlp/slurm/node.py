"""What `srun` starts on each node: torchrun, with a rank for each GPU."""

import os
import sys

import torch
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from vlp.system import allow_many_open_files


def start_ranks(hosts: list[str], address: str, port: str, arguments: list[str]) -> None:
    """Start this node's ranks. They meet at `address`, which is that of the first of `hosts`."""
    node = os.environ["SLURMD_NODENAME"]
    ranks = os.environ.get("VLP_RANKS_PER_NODE") or torch.cuda.device_count() or 1
    allow_many_open_files()  # The first node's torchrun holds a socket for every rank of the job.
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # This spares torchrun's warning. The ranks choose for themselves.
    place = [f"--nnodes={len(hosts)}", f"--node-rank={hosts.index(node)}", f"--nproc-per-node={ranks}"]
    try:
        run.main([*place, f"--master-addr={address}", f"--master-port={port}", "--module", "--", "vlp", *arguments])
    except (ChildFailedError, SignalException):
        sys.exit(f"the ranks on {node} ended before the run did")


if __name__ == "__main__":
    start_ranks(sys.argv[1].split(","), sys.argv[2], sys.argv[3], sys.argv[4:])
