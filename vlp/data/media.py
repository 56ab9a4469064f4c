"""What a sample can show: an image, a clip, or features that were computed before."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path

from PIL import Image

from vlp.data.features import Features, read_features
from vlp.data.files import FEATURE_SUFFIXES, VIDEO_SUFFIXES
from vlp.data.images import ImageSource, open_image
from vlp.data.visual import Visual


class Clip(ABC):
    @abstractmethod
    def frames(self, at: Sequence[float], min_side: int | None) -> list[Image.Image]:
        """The frames at these fractions of the clip's length."""


@dataclass(frozen=True)
class VideoFile(Clip):
    source: Path | bytes

    def frames(self, at: Sequence[float], min_side: int | None) -> list[Image.Image]:
        from vlp.data.video import read_frames  # loading FFmpeg takes time that image users need not wait

        return read_frames(self.source, at, min_side)


@dataclass(frozen=True)
class Deferred:
    """Media that is read only when it is needed, which may raise `BadSample`."""

    read: Callable[[], "Present"]


Present = ImageSource | Clip | Features | Visual | None  # None is for text that has no picture
Media = Present | Deferred


def present(media: Media) -> Present:
    return media.read() if isinstance(media, Deferred) else media


def by_suffix(media: Media) -> Media:
    """A path becomes a clip or features if it is named like one."""
    if isinstance(media, str | PathLike):
        path = Path(media)
        if path.suffix.lower() in VIDEO_SUFFIXES:
            return VideoFile(path)
        if path.suffix.lower() in FEATURE_SUFFIXES:
            return Deferred(partial(read_features, path))
    return media


def pictures(media: Present, at: Sequence[float], min_side: int | None) -> list[Image.Image]:
    """A clip's frames at the fractions `at`, an image alone, or nothing for features."""
    if media is None or isinstance(media, Features | Visual):
        return []
    return media.frames(at, min_side) if isinstance(media, Clip) else [open_image(media, min_side)]
