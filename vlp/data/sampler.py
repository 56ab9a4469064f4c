"""The order of the samples is a pure function of the seed and the position in the run.

Nothing here knows of workers, and ranks only divide a step among themselves. So the data's whole state is the step.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np

BLOCK = 256  # A lane is shuffled within blocks of this many samples, so that reads stay close together.


class Purpose(IntEnum):
    """Each purpose has a random stream of its own, from the same seed."""

    ORDER, BLOCK, SAMPLE, DROPOUT, FRAMING = range(5)


def generator(seed: int, purpose: Purpose, *place: int) -> np.random.Generator:
    """Return the random generator for one purpose at one place in the run, such as an epoch and a sample."""
    return np.random.default_rng((seed, purpose, *place))


@dataclass(frozen=True)
class Schedule:
    """A schedule cuts each epoch into steps. An epoch's last step takes what is left."""

    samples: int
    batch_size: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples / self.batch_size)

    def micro_batch(self, step: int, part: int, parts: int) -> tuple[int, range]:
        """Return the epoch, and the places in it, of one of a step's near-equal `parts`. All count from 0."""
        epoch, within = divmod(step, self.steps_per_epoch)
        first = within * self.batch_size
        size = min(self.batch_size, self.samples - first)
        return epoch, range(first + size * part // parts, first + size * (part + 1) // parts)


class LaneOrder:
    """This is one epoch over shards, shuffled so that every reader moves forward through a few stretches of them.

    The shards are shuffled and joined into a ring, which is cut from a random point into lanes of near-equal length.
    The epoch takes a chunk of samples from each lane in turn. A step has one chunk from each, so a rank always reads
    the same lanes.
    """

    def __init__(self, counts: list[int], batch_size: int, seed: int, epoch: int) -> None:
        self._seed, self._epoch, self._total = seed, epoch, sum(counts)
        self._chunk, self._lanes = chunk_and_lanes(batch_size)
        random = generator(seed, Purpose.ORDER, epoch)
        self._shards = random.permutation(len(counts))
        self._shard_starts = _starts(np.array(counts)[self._shards])

        rounds, rest = divmod(self._total, self._lanes * self._chunk)
        self._lengths = rounds * self._chunk + np.clip(rest - self._chunk * np.arange(self._lanes), 0, self._chunk)
        # Neighbours in a step are neighbours on the ring, so a node keeps to few shards; and every step spans the ring.
        chunks_per_step = batch_size // self._chunk
        around = np.argsort(np.arange(self._lanes) % chunks_per_step, kind="stable")
        self._lane_starts = np.empty_like(around)
        self._lane_starts[around] = random.integers(self._total) + _starts(self._lengths[around])
        self._block_order = lru_cache(maxsize=4 * self._lanes)(self._shuffle_block)

    def locate(self, place: int) -> tuple[int, int]:
        """Return the shard of the sample at `place` in the epoch, and the sample's number in that shard."""
        chunk, in_chunk = divmod(place, self._chunk)
        turn, lane = divmod(chunk, self._lanes)
        block, in_block = divmod(turn * self._chunk + in_chunk, BLOCK)
        in_lane = block * BLOCK + int(self._block_order(lane, block)[in_block])
        in_ring = (int(self._lane_starts[lane]) + in_lane) % self._total
        shard = int(self._shard_starts.searchsorted(in_ring, side="right")) - 1
        return int(self._shards[shard]), in_ring - int(self._shard_starts[shard])

    def _shuffle_block(self, lane: int, block: int) -> np.ndarray:
        size = min(BLOCK, int(self._lengths[lane]) - block * BLOCK)
        return generator(self._seed, Purpose.BLOCK, self._epoch, lane, block).permutation(size)


def chunk_and_lanes(batch_size: int) -> tuple[int, int]:
    """Return the size of a chunk, which is 32 samples at most, and the number of lanes, which is 32 or more."""
    largest = min(32, batch_size // 32)
    chunk = max((size for size in range(1, largest + 1) if batch_size % size == 0), default=1)
    return chunk, batch_size // chunk * math.ceil(32 / batch_size)


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths
