"""The watchdog ends a rank that is stuck, or that has lost another rank, so a job never idles to its time limit."""

import atexit
import logging
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import torch
from torch import distributed

log = logging.getLogger(__name__)

T = TypeVar("T")


class Watchdog:
    """A thread that wakes once a second. It counts its wakings and ignores the clock, so a laptop may sleep."""

    def __init__(self) -> None:
        # Only the training thread writes these three.
        self._open_loops: set[object] = set()
        self._ticks = 0
        self._is_excused = False
        self._ending = threading.Event()

    def start(self, rank: int, timeout: float, heartbeats: Any) -> None:
        """Start the thread. `heartbeats` is a gloo group with this `timeout` and no other use, or None for one rank."""
        thread = threading.Thread(target=self._watch, args=(rank, timeout, heartbeats), daemon=True)
        thread.start()
        atexit.register(self._end, thread)

    def watched(self, items: Iterable[T]) -> Iterator[T]:
        """Yield `items`. Each one must arrive within the time-out, and be dealt with within it too."""
        loop = object()
        self._open_loops.add(loop)
        try:
            for item in items:
                self.tick()
                yield item
                self.tick()
        finally:
            self._open_loops.discard(loop)

    def forget_loops(self) -> None:
        """Stop watching the loops that an exception left open. A notebook keeps them alive in its last traceback."""
        self._open_loops.clear()

    def tick(self) -> None:
        """Report progress, as from within an item that takes long."""
        self._ticks += 1

    @contextmanager
    def excused(self) -> Iterator[None]:
        """Do not count the time that is spent on waiting for other ranks, which have watchdogs of their own."""
        self._is_excused = True
        try:
            yield
        finally:
            self._is_excused = False

    def _watch(self, rank: int, timeout: float, heartbeats: Any) -> None:
        idle_seconds, seen_ticks = 0, self._ticks
        while True:
            is_ending = self._ending.wait(1)
            if heartbeats is not None and _any_rank_is_ending(is_ending, heartbeats, rank, timeout):
                heartbeats = None  # From now on, a rank that is gone has finished and has not died.
            if is_ending:
                return
            if self._ticks != seen_ticks or not self._open_loops:
                idle_seconds, seen_ticks = 0, self._ticks
            elif not self._is_excused:
                idle_seconds += 1
            if idle_seconds >= timeout:
                _abort(f"rank {rank} has been stuck on one batch for {timeout:g} s (--train.timeout)")

    def _end(self, thread: threading.Thread) -> None:
        self._ending.set()
        thread.join()


def _any_rank_is_ending(is_ending: bool, heartbeats: Any, rank: int, timeout: float) -> bool:
    """Exchange a heartbeat with the other ranks, and abort if one of them does not answer."""
    ending = torch.tensor([int(is_ending)])
    try:
        distributed.all_reduce(ending, group=heartbeats)
    except RuntimeError:
        _abort(f"rank {rank} has lost another rank, which died or was silent for {timeout:g} s (--train.timeout)")
    return bool(ending)


def _abort(reason: str) -> NoReturn:
    """End the process at once. The training thread may be in a call that never returns, so nothing is unwound."""
    log.error("error: %s; the same command goes on from the last checkpoint", reason)
    os._exit(1)
