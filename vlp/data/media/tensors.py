"""A model takes images and clips in two forms: pixels, or visual features. One sample is a batch of one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlp.data.text.sequences import TEMPLATE_PADDING


class Pixels(NamedTuple):
    """This is the vision encoder's input. An image is a clip of one frame."""

    values: Tensor  # uint8 [batch, frames or tiles, height, width, 3]; normalised on the device
    kept_patches: Tensor | None = None  # [batch, kept], the pooled patches to look at where the others are dropped
    tile_boxes: Tensor | None = None  # [batch, tiles, 4], where the pictures are tiles; the last is the whole image
    present: Tensor | None = None  # bool [batch, tiles]; None where no tile is padding
    template: Tensor | None = None  # [batch, length], as in `VisualFeatures`

    @property
    def frames(self) -> int:
        return self.values.shape[1] if self.tile_boxes is None else 1


class VisualFeatures(NamedTuple):
    """These are visual tokens before the projector: the vision encoder's output, or stored features."""

    features: Tensor  # [batch, tokens, width]
    boxes: Tensor  # [batch, tokens, 4]: left, top, right and bottom, from 0 to 1
    times: Tensor | None = None  # [batch, tokens], from 0 to 1; None for still images
    valid: Tensor | None = None  # bool [batch, tokens]; None where nothing is padding
    # The last two are for chat models. By default they show one whole picture, and ask for its caption.
    template: Tensor | None = None  # [batch, length], the tokens around the visual tokens, and a slot for each
    instruction: Tensor | None = None  # [1, length], the prompt that all sequences share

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
    pixels = [sample for sample in inputs if isinstance(sample, Pixels)]
    if not pixels:
        return _join_features([sample for sample in inputs if isinstance(sample, VisualFeatures)])
    if all(sample.tile_boxes is not None for sample in pixels):
        return _join_tiles(pixels)
    longest = max(pixels, key=lambda sample: sample.frames)
    clips = [
        sample if sample.values.shape[1] == sample.frames == longest.frames else _still(sample, longest)
        for sample in pixels
    ]
    return Pixels(torch.cat([clip.values for clip in clips]), template=_padded_templates(clips))


def _still(image: Pixels, clip: Pixels) -> Pixels:
    """Return an image as a clip like this one, in which nothing moves."""
    return clip._replace(values=image.values[:, -1:].expand_as(clip.values))


def _join_tiles(samples: list[Pixels]) -> Pixels:
    return Pixels(
        _padded([sample.values for sample in samples]),
        tile_boxes=_padded([sample.tile_boxes for sample in samples if sample.tile_boxes is not None]),
        present=_unless_equal([sample.values.shape[1] for sample in samples]),
        template=_padded_templates(samples),
    )


def _join_features(samples: list[VisualFeatures]) -> VisualFeatures:
    """Pad the samples to the same number of visual tokens. An image among clips is given the time 0.5."""
    times = None
    if any(sample.times is not None for sample in samples):
        times = _padded([_times_or_middle(sample) for sample in samples])
    valid = _unless_equal([sample.features.shape[1] for sample in samples])
    features, boxes = _padded([sample.features for sample in samples]), _padded([sample.boxes for sample in samples])
    return VisualFeatures(features, boxes, times, valid, _padded_templates(samples))


def _unless_equal(lengths: list[int]) -> Tensor | None:
    """Return bool [samples, longest], which is false for padding, or None if no sample needs any."""
    return None if min(lengths) == max(lengths) else torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def _padded_templates(samples: Sequence[Inputs]) -> Tensor | None:
    templates = [sample.template for sample in samples if sample.template is not None]
    return _padded(templates, TEMPLATE_PADDING) if len(templates) == len(samples) else None


def _times_or_middle(sample: VisualFeatures) -> Tensor:
    return torch.full(sample.boxes.shape[:2], 0.5) if sample.times is None else sample.times


def _padded(singles: list[Tensor], value: int = 0) -> Tensor:
    return pad_sequence([single[0] for single in singles], batch_first=True, padding_value=value)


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
