"""What a loader reads from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from vlp.data.compact import Compact
from vlp.data.media.features import Features, FeatureWidths
from vlp.data.media.sources import Media, present
from vlp.data.sampler import Purpose, generator
from vlp.errors import BadSample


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


class Augmented:
    """Another source's samples, changed by `augment`. This is for a change of the picture that changes the text too."""

    def __init__(self, source: ListSource, augment: Callable[[Sample, np.random.Generator], Sample], seed: int) -> None:
        self._source, self._augment, self._seed = source, augment, seed

    def __len__(self) -> int:
        return len(self._source)

    def read(self, epoch: int, place: int) -> Sample:
        return self._augment(self._source.read(epoch, place), generator(self._seed, Purpose.FRAMING, epoch, place))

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


def first_samples(source: Source, count: int) -> Iterator[Sample]:
    """Yield the readable ones among a source's first `count` samples. An epoch over the source names the others."""
    for place in range(min(count, len(source))):
        with suppress(BadSample):
            yield source.read(0, place)


def stored_widths(samples: Sequence[Sample]) -> FeatureWidths | None:
    """Return the widths of the first readable sample, if it is stored features."""
    for sample in samples:
        with suppress(BadSample):
            media = present(sample.media)
            if not isinstance(media, Features):
                return None
            return FeatureWidths(media.values.shape[1], media.flow_width, has_boxes=media.boxes is not None)
    return None


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return generator(seed, Purpose.ORDER, epoch).permutation(count)
