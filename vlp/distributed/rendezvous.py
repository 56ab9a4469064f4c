"""How the ranks find each other, on one host or on several."""

import atexit
import os
import resource
import socket
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address

import psutil
import torch
from torch import distributed

from vlp.errors import UserError
from vlp.system import allow_many_open_files

DEFAULT_TIMEOUT = 900.0
_LOOPBACK = "127.0.0.1"


def start_process_group(device: torch.device, timeout: float) -> None:
    """Start torch's default process group, unless it exists. It waits longer than the watchdog's `timeout`."""
    if distributed.is_initialized():
        return
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    limit = timedelta(seconds=max(timeout, DEFAULT_TIMEOUT) + 60)
    store: distributed.Store = distributed.HashStore()  # One process needs no address and no port.
    if size > 1:
        _allow_sockets_for(size)
        store, _, _ = next(distributed.rendezvous("env://", rank, size, timeout=limit))
        store = distributed.PrefixStore("vlp", store)
        if interface := _interface_to_other_ranks(store, is_last_rank=rank == size - 1):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=limit, store=store, rank=rank, world_size=size)
    atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)


def _allow_sockets_for(ranks: int) -> None:
    """Raise the limit on open files. There are at least two gloo groups, and each has a socket for every rank."""
    allow_many_open_files()
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limit < 2 * ranks:
        raise UserError(f"{ranks:,} ranks need more than the {limit:,} open files allowed; raise `ulimit -Hn`")


def _interface_to_other_ranks(store: distributed.Store, is_last_rank: bool) -> str | None:
    """Return the network interface at which the other ranks can reach this one.

    Left alone, gloo listens at the address of the host's name, which Debian and Ubuntu make 127.0.1.1. On the first
    host even MASTER_ADDR may resolve to that, so its ranks take the route to the last rank instead.
    """
    address = _source_address(os.environ["MASTER_ADDR"])
    if is_last_rank:
        store.set("last rank's address", address)
    if ip_address(address).is_loopback:
        address = _source_address(store.get("last rank's address").decode())
    interfaces = psutil.net_if_addrs()
    return next((name for name in interfaces if any(entry.address == address for entry in interfaces[name])), None)


def _source_address(host: str) -> str:
    """Return the address from which this host sends to `host`."""
    for family, kind, _, _, destination in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(destination)  # This sends nothing. It only looks up the route.
            return probe.getsockname()[0]
    return _LOOPBACK
