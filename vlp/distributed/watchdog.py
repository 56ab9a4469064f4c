"""Ends a rank that is stuck, or whose fellows are dead or frozen, so that a job never idles to its time limit."""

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
    """A thread that wakes once a second. It counts those, not the clock, so a laptop may sleep."""

    def __init__(self) -> None:
        self._loops = 0  # how many watched loops the main thread is in
        self._progress = 0  # only the main thread writes these
        self._excused = False
        self._ending = threading.Event()

    def start(self, rank: int, limit: float, heartbeats: Any) -> None:
        """`heartbeats` is a gloo group for this alone, whose time-out is `limit`; None for a single rank."""
        thread = threading.Thread(target=self._watch, args=(rank, limit, heartbeats), daemon=True)
        thread.start()
        atexit.register(self._end, thread)

    def watched(self, items: Iterable[T]) -> Iterator[T]:
        """Each item must come, and then be dealt with, within the limit."""
        self._loops += 1
        try:
            for item in items:
                self._progress += 1
                yield item
                self._progress += 1
        finally:
            self._loops -= 1

    def tick(self) -> None:
        """Progress within a long item."""
        self._progress += 1

    @contextmanager
    def excused(self) -> Iterator[None]:
        """For waiting on other ranks, which are watched themselves."""
        self._excused = True
        try:
            yield
        finally:
            self._excused = False

    def _watch(self, rank: int, limit: float, heartbeats: Any) -> None:
        idle, seen = 0, self._progress
        while not (self._ending.wait(1) and heartbeats is None):
            if heartbeats is not None and _any_is_ending(self._ending.is_set(), heartbeats, rank, limit):
                heartbeats = None  # from here on, a rank that is gone has not died
            if self._progress != seen or not self._loops:
                idle, seen = 0, self._progress
            elif not self._excused and (idle := idle + 1) >= limit:
                _abort(f"rank {rank} has been stuck on one batch for {limit:g} s (--train.timeout)")

    def _end(self, thread: threading.Thread) -> None:
        self._ending.set()
        thread.join()


def _any_is_ending(this_one: bool, heartbeats: Any, rank: int, limit: float) -> bool:
    ending = torch.tensor([int(this_one)])
    try:
        distributed.all_reduce(ending, group=heartbeats)
    except RuntimeError:
        _abort(f"rank {rank} has lost another rank, which died or was silent for {limit:g} s (--train.timeout)")
    return bool(ending)


def _abort(reason: str) -> NoReturn:
    """The main thread may be in a call that never returns, so there is no unwinding."""
    log.error("error: %s; the same command goes on from the last checkpoint", reason)
    os._exit(1)
