"""A model takes images and clips in two forms: pixels, or visual features. One sample is a batch of one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class Pixels(NamedTuple):
    """This is the vision encoder's input. An image is a clip of one frame."""

    values: Tensor  # uint8 [batch, frames, height, width, 3]; normalised on the device
    kept_patches: Tensor | None = None  # [batch, kept], the pooled patches to look at where the others are dropped


class VisualFeatures(NamedTuple):
    """These are visual tokens before the projector: the vision encoder's output, or stored features."""

    features: Tensor  # [batch, tokens, width]
    boxes: Tensor  # [batch, tokens, 4]: left, top, right and bottom, from 0 to 1
    times: Tensor | None = None  # [batch, tokens], from 0 to 1; None for still images
    valid: Tensor | None = None  # bool [batch, tokens]; None where nothing is padding

    @property
    def whole(self) -> Tensor:
        """Return bool [batch, tokens], true where a token stands for a whole image, as a class token does."""
        return (self.boxes[..., 2:] - self.boxes[..., :2] == 1).all(dim=2)

    @property
    def shown(self) -> Tensor:
        """Return bool [batch, tokens], true where a token is not padding. Unlike `valid`, this is never None."""
        return torch.ones_like(self.boxes[..., 0], dtype=torch.bool) if self.valid is None else self.valid


Inputs = Pixels | VisualFeatures


def join(inputs: Sequence[Inputs]) -> Inputs:
    """Return one batch from single samples, which are all pixels or all features."""
    if clips := [sample.values for sample in inputs if isinstance(sample, Pixels)]:
        frames = max(clip.shape[1] for clip in clips)  # An image among clips becomes a clip in which nothing moves.
        return Pixels(torch.cat([clip.expand(-1, frames, -1, -1, -1) for clip in clips]))
    return _join_features([sample for sample in inputs if isinstance(sample, VisualFeatures)])


def _join_features(samples: list[VisualFeatures]) -> VisualFeatures:
    """Pad the samples to the same number of visual tokens. An image among clips is given the time 0.5."""
    times = valid = None
    if any(sample.times is not None for sample in samples):
        times = _padded([_times_or_middle(sample) for sample in samples])
    lengths = torch.tensor([sample.features.shape[1] for sample in samples])
    if lengths.min() != lengths.max():
        valid = torch.arange(int(lengths.max())) < lengths[:, None]
    features = _padded([sample.features for sample in samples])
    return VisualFeatures(features, _padded([sample.boxes for sample in samples]), times, valid)


def _times_or_middle(sample: VisualFeatures) -> Tensor:
    return torch.full(sample.boxes.shape[:2], 0.5) if sample.times is None else sample.times


def _padded(singles: list[Tensor]) -> Tensor:
    return pad_sequence([single[0] for single in singles], batch_first=True)


def as_frames(clips: VisualFeatures, frames: int) -> VisualFeatures:
    """Return the frames of clips as one batch of images. Every clip has `frames` frames."""
    features = clips.features.unflatten(1, (frames, -1)).flatten(0, 1)
    boxes = clips.boxes.unflatten(1, (frames, -1)).flatten(0, 1)
    return VisualFeatures(features, boxes)


def as_clips(stills: VisualFeatures, numbers: Tensor) -> VisualFeatures:
    """Return a clip for each row of `numbers` [clips, frames], whose frames are the stills with those indices."""
    clips, frames = numbers.shape
    chosen = numbers.flatten()
    features, boxes = stills.features.index_select(0, chosen), stills.boxes.index_select(0, chosen)
    times = ((torch.arange(frames, device=numbers.device) + 0.5) / frames).repeat_interleave(boxes.shape[1])
    return VisualFeatures(features.view(clips, len(times), -1), boxes.view(clips, -1, 4), times.expand(clips, -1))


def whole_boxes(batch: int, tokens: int) -> Tensor:
    """Return [batch, tokens, 4], the boxes of visual tokens that each stand for a whole image."""
    return torch.tensor([0.0, 0.0, 1.0, 1.0]).expand(batch, tokens, 4)


def even_times(count: int) -> list[float]:
    """Return the middles of `count` equal parts of a clip, as fractions of its duration."""
    return [(index + 0.5) / count for index in range(count)]
