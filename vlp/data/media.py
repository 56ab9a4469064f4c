"""What a sample can show: an image, a clip, or features that were computed before."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from PIL import Image

from vlp.data.files import VIDEO_SUFFIXES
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
class Stored:
    """Features in place of pixels, read when they are needed."""

    read: Callable[[], Visual]


Media = ImageSource | Clip | Stored


def by_suffix(media: Media) -> Media:
    """A path becomes a clip if it is named like one."""
    if isinstance(media, str | PathLike) and Path(media).suffix.lower() in VIDEO_SUFFIXES:
        return VideoFile(Path(media))
    return media


def pictures(media: ImageSource | Clip, at: Sequence[float], min_side: int | None) -> list[Image.Image]:
    """A clip's frames at the fractions `at`, or an image alone."""
    return media.frames(at, min_side) if isinstance(media, Clip) else [open_image(media, min_side)]
