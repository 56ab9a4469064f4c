"""Throughput between two logged steps."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


class Meter:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._totals: Counter[str] = Counter()
        self._since = time.perf_counter()
        self.last_wait = 0.0

    def timed(self, items: Iterator[T]) -> Iterator[T]:
        """Note in `last_wait` how long each item took to come."""
        asked = time.perf_counter()
        for item in items:
            self.last_wait = time.perf_counter() - asked
            yield item
            asked = time.perf_counter()

    def add(self, tally: dict[str, float]) -> None:
        self._totals.update(tally)

    @contextmanager
    def paused(self, reason: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._since += (spent := time.perf_counter() - began)
        self.add({reason: spent})

    def read(self) -> dict[str, float]:
        """The figures since the last reading."""
        now = time.perf_counter()
        totals, seconds = self._totals, now - self._since
        self._totals, self._since = Counter(), now
        return {
            "samples_per_second": totals["pairs"] / seconds,
            "model_flops_per_second": totals["flops"] / seconds,
            "data_wait_seconds": totals["wait"] / self._ranks,
            "seconds": seconds,
            "save_seconds": totals["saving"],
            "unknown_token_share": totals["unknown_tokens"] / max(1, totals["tokens"]),
            "truncated_share": totals["truncated_tokens"] / max(1, totals["tokens"] + totals["truncated_tokens"]),
        }
