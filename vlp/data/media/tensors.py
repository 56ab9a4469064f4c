"""The two forms in which a model takes images and clips. One sample is a batch of one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class Pixels(NamedTuple):
    values: Tensor  # uint8 [batch, frames, height, width, 3]; normalised on the device
    kept_patches: Tensor | None = None  # [batch, kept], the pooled patches to look at where the others are dropped


class VisualFeatures(NamedTuple):
    features: Tensor  # [batch, parts, width]
    boxes: Tensor  # [batch, parts, 4]: left, top, right and bottom, from 0 to 1
    times: Tensor | None = None  # [batch, parts], from 0 to 1; None for still images
    valid: Tensor | None = None  # bool [batch, parts]; None where nothing is padding

    @property
    def whole(self) -> Tensor:
        """bool [batch, parts]: those that stand for a whole picture, as a class token does."""
        return (self.boxes[..., 2:] - self.boxes[..., :2] == 1).all(dim=2)

    @property
    def shown(self) -> Tensor:
        """`valid`, also where nothing is padding."""
        return torch.ones_like(self.boxes[..., 0], dtype=torch.bool) if self.valid is None else self.valid


Inputs = Pixels | VisualFeatures


def join(inputs: Sequence[Inputs]) -> Inputs:
    """One batch from single samples of one kind."""
    if pixels := [one.values for one in inputs if isinstance(one, Pixels)]:
        frames = max(one.shape[1] for one in pixels)  # an image among clips is a clip in which nothing moves
        return Pixels(torch.cat([one.expand(-1, frames, -1, -1, -1) for one in pixels]))
    visuals = [one for one in inputs if isinstance(one, VisualFeatures)]
    parts = torch.tensor([one.features.shape[1] for one in visuals])
    times = [torch.full(one.boxes.shape[:2], 0.5) if one.times is None else one.times for one in visuals]
    return VisualFeatures(
        features=_padded([one.features for one in visuals]),
        boxes=_padded([one.boxes for one in visuals]),
        times=_padded(times) if any(one.times is not None for one in visuals) else None,
        valid=None if parts.min() == parts.max() else torch.arange(int(parts.max())) < parts[:, None],
    )


def _padded(singles: list[Tensor]) -> Tensor:
    return pad_sequence([single[0] for single in singles], batch_first=True)


def as_frames(clips: VisualFeatures, frames: int) -> VisualFeatures:
    """Clips of so many frames each, as one batch of stills."""
    return VisualFeatures(*(part.unflatten(1, (frames, -1)).flatten(0, 1) for part in clips[:2]))


def as_clips(stills: VisualFeatures, numbers: Tensor) -> VisualFeatures:
    """A clip of the stills in each row of `numbers`."""
    (clips, frames), chosen = numbers.shape, numbers.flatten()
    features, boxes = stills.features.index_select(0, chosen), stills.boxes.index_select(0, chosen)
    times = ((torch.arange(frames, device=numbers.device) + 0.5) / frames).repeat_interleave(boxes.shape[1])
    return VisualFeatures(features.view(clips, len(times), -1), boxes.view(clips, -1, 4), times.expand(clips, -1))


def whole_boxes(batch: int, parts: int) -> Tensor:
    """The boxes of parts that each stand for a whole picture."""
    return torch.tensor([0.0, 0.0, 1.0, 1.0]).expand(batch, parts, 4)


def even_times(count: int) -> list[float]:
    """The middles of `count` equal stretches of a clip."""
    return [(index + 0.5) / count for index in range(count)]
