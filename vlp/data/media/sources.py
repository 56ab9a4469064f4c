"""What a sample can show: an image, a clip, or features that were computed before."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import ClassVar

from PIL import Image

from vlp.data.files import FEATURE_SUFFIXES, VIDEO_SUFFIXES
from vlp.data.media.features import Features, read_features
from vlp.data.media.images import ImageSource, image_size, open_image
from vlp.data.media.tensors import Pixels, VisualFeatures
from vlp.errors import BadSample


class Clip(ABC):
    @abstractmethod
    def frames(self, at: Sequence[float], min_side: int | None) -> list[Image.Image]:
        """The frames at these fractions of the clip's length."""

    @property
    def duration(self) -> float:
        """In seconds."""
        return 1.0


@dataclass(frozen=True)
class VideoFile(Clip):
    source: Path | bytes

    def frames(self, at: Sequence[float], min_side: int | None) -> list[Image.Image]:
        from vlp.data.media.video import read_frames  # loading FFmpeg takes time that image users need not wait

        return read_frames(self.source, at, min_side)

    @cached_property
    def duration(self) -> float:
        from vlp.data.media.video import read_duration

        return read_duration(self.source)


@dataclass(frozen=True)
class Segment(Clip):
    """A stretch of a clip, between two fractions of it. Past the end it shows the last frame."""

    clip: Clip
    start: float
    stop: float
    LAST: ClassVar[float] = 1 - 1e-9

    def frames(self, at: Sequence[float], min_side: int | None) -> list[Image.Image]:
        return self.clip.frames([min(self.start + one * (self.stop - self.start), self.LAST) for one in at], min_side)

    @property
    def duration(self) -> float:
        return self.clip.duration * (self.stop - self.start)


@dataclass(frozen=True)
class Chunks:
    """The cached features of a long video, as clips of so many `frames` each."""

    clips: Sequence["Media"]
    frames: int


@dataclass(frozen=True)
class Deferred:
    """Media that is read only when it is needed, which may raise `BadSample`."""

    read: Callable[[], "Present"]


Present = (
    ImageSource | Clip | Features | Chunks | Pixels | VisualFeatures | None
)  # None is for text that has no picture
Media = Present | Deferred


def present(media: Media) -> Present:
    return media.read() if isinstance(media, Deferred) else media


def unreadable(reason: str) -> Deferred:
    """Return media that raises `BadSample` when it is read, for a sample that keeps its place without its file."""
    return Deferred(partial(_refuse, reason))


def _refuse(reason: str) -> Present:
    raise BadSample(reason)


def by_suffix(media: Media) -> Media:
    """A path becomes a clip or features if it is named like one."""
    if isinstance(media, str | PathLike):
        path = Path(media)
        if path.suffix.lower() in VIDEO_SUFFIXES:
            return VideoFile(path)
        if path.suffix.lower() in FEATURE_SUFFIXES:
            return Deferred(partial(read_features, path))
    return media


def size_of(media: Present) -> tuple[int, int]:
    """The width and height of the upright picture, in its own pixels. Features have a size of 1."""
    if isinstance(media, str | PathLike | bytes | Image.Image):
        return image_size(media)
    return next((picture.size for picture in pictures(media, [0.0], None)), (1, 1))


def pictures(media: Present, at: Sequence[float], min_side: int | None) -> list[Image.Image]:
    """A clip's frames at the fractions `at`, an image alone, or nothing for features."""
    if media is None or isinstance(media, Features | Chunks | Pixels | VisualFeatures):
        return []
    return media.frames(at, min_side) if isinstance(media, Clip) else [open_image(media, min_side)]
