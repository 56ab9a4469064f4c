"""A long video as numbered frames at a fixed rate, whether it is pixels, cached features or stored ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from vlp.data.media.features import Features
from vlp.data.media.processor import WHOLE, ImageProcessor
from vlp.data.media.sources import Chunks, Clip, Media, Segment, present
from vlp.data.media.tensors import Inputs, VisualFeatures, as_clips, as_frames
from vlp.data.records import Box
from vlp.errors import BadSample

MAX_SECONDS = 48 * 3600


@dataclass(frozen=True)
class VideoFrames:
    """Frame n is the one at (n + ½) / `fps` seconds. Boundary n lies before it."""

    media: Media
    duration: float
    fps: float

    def __post_init__(self) -> None:
        if not 0 < self.duration <= MAX_SECONDS:
            raise BadSample(f"a video must last from 0 to {MAX_SECONDS // 3600} hours, not {self.duration:g} s")

    def __len__(self) -> int:
        return max(1, round(self.duration * self.fps))

    def boundaries(self, start: float, end: float) -> tuple[int, int]:
        """The nearest to these seconds that have a frame between them."""
        first, last = (math.ceil(seconds * self.fps - 0.5) for seconds in (start, end))
        first = min(first, len(self) - 1)
        return first, min(max(last, first + 1), len(self))

    def seconds(self, boundary: int) -> float:
        return self.duration if boundary >= len(self) else boundary / self.fps

    def take(self, numbers: Sequence[int], image_processor: ImageProcessor, crop: Box = WHOLE) -> Inputs:
        """These ascending frames as one clip. Past the end it is the last one again."""
        media, inside = present(self.media), np.minimum(numbers, len(self) - 1)
        shares = np.minimum((inside + 0.5) / self.fps / self.duration, Segment.LAST)
        if isinstance(media, Features):
            return image_processor.frames_of(media, shares)
        if isinstance(media, Chunks):
            return _from_chunks(media, inside)
        return image_processor.pixels(media, shares.tolist(), crop)

    def in_chunks(self, frames: int) -> list[Segment]:
        """As short clips of so many frames, whose features can be cached like any clip's."""
        if not isinstance(self.media, Clip):
            return []
        share, count = frames / self.fps / self.duration, math.ceil(len(self) / frames)
        return [Segment(self.media, number * share, (number + 1) * share) for number in range(count)]


def spread_frames(first: int, last: int, count: int, random: np.random.Generator | None = None) -> tuple[int, ...]:
    """`count` frames between two boundaries, one from each equal stretch: its middle, or any."""
    within = 0.5 if random is None else random.random(count)
    return tuple((first + (np.arange(count) + within) * (last - first) / count).astype(int).tolist())


def _from_chunks(chunks: Chunks, numbers: np.ndarray) -> VisualFeatures:
    needed, place = np.unique(numbers // chunks.frames, return_inverse=True)
    read = [present(chunks.clips[number]) for number in needed]
    if not all(isinstance(one, VisualFeatures) for one in read):
        raise BadSample("a part of the video is damaged")
    features, boxes = (torch.cat([one[part] for one in read]) for part in (0, 1))  # type: ignore[index, misc]
    stills = as_frames(VisualFeatures(features, boxes), chunks.frames)
    return as_clips(stills, torch.from_numpy(place * chunks.frames + numbers % chunks.frames)[None])
