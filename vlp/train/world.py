"""The processes of a run, whichever launcher started them, and how they agree."""

import atexit
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

from vlp.errors import UserError
from vlp.system import keep_freed_memory, usable_cores

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    cores: int = 1  # this rank's share of its node
    device: torch.device = torch.device("cpu")
    hosts: Any = None  # a gloo group: agreeing through it never waits for a GPU

    @classmethod
    def join(cls, threads: int | None = None) -> "World":
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
        device = _device(int(os.environ.get("LOCAL_RANK", 0)))
        cores = max(1, usable_cores() // local_size)
        # Launchers export OMP_NUM_THREADS=1, which would leave a CPU run on one core.
        torch.set_num_threads(threads or (cores if device.type == "cpu" else 1))
        keep_freed_memory()
        if rank:
            logging.getLogger("vlp").setLevel(logging.WARNING)
        if size == 1:
            return cls(cores=cores, device=device)
        start_process_group(device)
        return cls(rank, size, cores, device, distributed.new_group(backend="gloo"))

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def total(self, numbers: dict[str, float]) -> dict[str, float]:
        """Each number summed over the ranks."""
        if self.size == 1:
            return numbers
        values = torch.tensor(list(numbers.values()), dtype=torch.float64)
        distributed.all_reduce(values, group=self.hosts)
        return dict(zip(numbers, values.tolist(), strict=True))

    def gather(self, items: list[T]) -> list[T]:
        """Every rank's items, on every rank."""
        if self.size == 1:
            return items
        shares: list[Any] = [None] * self.size
        distributed.all_gather_object(shares, items, group=self.hosts)
        return [item for share in shares for item in share]

    def by_leader(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets its result or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = work()
            except (UserError, OSError) as error:
                outcome[1] = error
        distributed.broadcast_object_list(outcome, group=self.hosts, src=0)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def leader_first(self, work: Callable[[], T]) -> T:
        """Every rank does the work, but rank 0 before the rest, so that what it downloads is downloaded once."""
        results: list[T] = []
        self.by_leader(lambda: results.append(work()))
        return results[0] if self.leads else work()


def start_process_group(device: torch.device) -> None:
    if not distributed.is_initialized():
        alone = int(os.environ.get("WORLD_SIZE", 1)) == 1  # one process needs no address and no port
        place: dict[str, Any] = {"store": distributed.HashStore(), "rank": 0, "world_size": 1} if alone else {}
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", **place)
        atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)


def _device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        return torch.device("cpu")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
