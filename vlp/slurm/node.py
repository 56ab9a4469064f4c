"""What `srun` starts on each node: torchrun, with a rank for each GPU."""

import os
import socket
import sys
from contextlib import suppress

import psutil
import torch
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def start_ranks(hosts: list[str], address: str, port: str, arguments: list[str]) -> None:
    """The first of `hosts` is at `address`."""
    node = os.environ["SLURMD_NODENAME"]
    ranks = os.environ.get("VLP_RANKS_PER_NODE") or torch.cuda.device_count() or 1
    # Left alone, gloo takes the address of the host's name, which on many systems is the loopback.
    if len(hosts) > 1 and (interface := _interface_towards(address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # or torchrun warns; the ranks choose their threads themselves
    place = [f"--nnodes={len(hosts)}", f"--node-rank={hosts.index(node)}", f"--nproc-per-node={ranks}"]
    try:
        run.main([*place, f"--master-addr={address}", f"--master-port={port}", "--module", "--", "vlp", *arguments])
    except (ChildFailedError, SignalException):
        sys.exit(f"the ranks on {node} ended before the run did")


def _interface_towards(address: str) -> str | None:
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # this sends nothing; it only looks up the route
        own = probe.getsockname()[0]
        return next((name for name, has in psutil.net_if_addrs().items() if own in (one.address for one in has)), None)
    return None


if __name__ == "__main__":
    start_ranks(sys.argv[1].split(","), sys.argv[2], sys.argv[3], sys.argv[4:])
