"""From visual features, with their places and times, to the stack's input."""

import math

import torch
from torch import Tensor, nn

from vlp.data.media.tensors import VisualFeatures
from vlp.models.config import ModelSpec
from vlp.kernels.dropout import Dropout
from vlp.models.linear import Linear

_OCTAVES = 4
BOX_WAVES = 4 * 2 * _OCTAVES  # a sine and a cosine of each edge


class Projector(nn.Module):
    centre: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        width = spec.stack.width
        # Half of a CLIP feature is the same in every picture, which drowns the rest until it is taken out.
        self.register_buffer("centre", torch.zeros(spec.visual_width))
        self.features = Linear(spec.visual_width, width)
        # A CNN's grid and a detector's regions do not say where they are.
        self.boxes = Linear(BOX_WAVES, width, bias=False)
        frames = spec.config.frames
        self.times = nn.Parameter(torch.zeros(frames, spec.visual_width)) if frames > 1 else None
        self.norm = nn.LayerNorm(width)
        self.summary = nn.Parameter(torch.zeros(width, spec.visual_width))
        self.dropout = Dropout(spec.config.dropout)

    def forward(self, visual: VisualFeatures) -> tuple[Tensor, Tensor]:
        """The parts, [batch, parts, width], and a summary to add to every word, [batch, width].

        A class token is the best of CLIP's features, but as one key among fifty a short run never learns to attend to
        it. So the summary hands the words the mean of the parts that stand for a whole picture, if there are any.
        """
        dtype = self.features.weight.dtype
        features = (visual.features - self.centre).to(dtype)
        if self.times is not None and visual.times is not None:
            features = features + _nearness(visual.times, len(self.times)).to(dtype) @ self.times
        summary = mean_of(features, visual.whole)
        parts = self.norm(self.features(features) + self.boxes(box_waves(visual.boxes).to(dtype)))
        return parts, nn.functional.linear(self.dropout(summary), self.summary)


def mean_of(features: Tensor, chosen: Tensor) -> Tensor:
    """[batch, width], over the `chosen` [batch, parts]; 0 where there is none."""
    shares = chosen[:, None].to(features.dtype)
    return (shares / shares.sum(dim=2, keepdim=True).clamp(min=1) @ features)[:, 0]


def gist(visual: VisualFeatures) -> Tensor:
    """[batch, width]: the mean of the parts that stand for a whole picture, or with none of all."""
    whole = visual.whole
    return mean_of(visual.features, torch.where(whole.any(dim=1, keepdim=True), whole, visual.shown))


def box_waves(boxes: Tensor) -> Tensor:
    angles = (boxes[..., None] * math.pi * 2 ** torch.arange(_OCTAVES, device=boxes.device)).flatten(2)
    return torch.cat([angles.sin(), angles.cos()], dim=2)


def _nearness(times: Tensor, rows: int) -> Tensor:
    """Weights that interpolate between the rows of the time embedding, so that any number of frames can be read."""
    row = (times * rows - 0.5).clamp(0, rows - 1)
    return (1 - (row[..., None] - torch.arange(rows, device=times.device)).abs()).clamp(min=0)
