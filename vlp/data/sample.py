"""What a loader reads from."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from vlp.data.compact import Compact
from vlp.data.media.sources import Media
from vlp.data.sampler import Purpose, generator


class Sample(NamedTuple):
    key: Any  # names it in logs and predictions
    media: Media
    texts: tuple[Any, ...]  # its captions, or its questions


class Source(Protocol):
    def __len__(self) -> int: ...

    def read(self, epoch: int, place: int) -> Sample:
        """The sample at `place` in a pass. Raises `BadSample`, with its name, if it cannot be read."""
        ...


class ListSource:
    """Samples that can be read in any order: shuffled anew for each pass, or as they are with no seed."""

    def __init__(self, samples: Sequence[Sample], seed: int | None = None) -> None:
        self._samples, self._seed = samples, seed

    def __len__(self) -> int:
        return len(self._samples)

    def read(self, epoch: int, place: int) -> Sample:
        return self._samples[place if self._seed is None else int(_shuffled(len(self), self._seed, epoch)[place])]

    def before_fork(self) -> None:
        if isinstance(self._samples, list):
            self._samples = Compact(self._samples, Sample)


class Framed:
    """Another source's samples, each as `frame` shows it: for augmenting that changes the text with the picture."""

    def __init__(self, source: ListSource, frame: Callable[[Sample, np.random.Generator], Sample], seed: int) -> None:
        self._source, self._frame, self._seed = source, frame, seed

    def __len__(self) -> int:
        return len(self._source)

    def read(self, epoch: int, place: int) -> Sample:
        return self._frame(self._source.read(epoch, place), generator(self._seed, Purpose.FRAMING, epoch, place))

    def before_fork(self) -> None:
        self._source.before_fork()


class FirstOf:
    """The start of another source's first pass."""

    def __init__(self, source: Source, count: int) -> None:
        self._source, self._count = source, min(count, len(source))

    def __len__(self) -> int:
        return self._count

    def read(self, epoch: int, place: int) -> Sample:
        return self._source.read(0, place)


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return generator(seed, Purpose.ORDER, epoch).permutation(count)
