"""A window of a long video as one part a frame, which is how events are found."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, normalize, pad

from vlp.data.media.tensors import VisualFeatures, as_frames, whole_boxes
from vlp.models.config import ModelSpec
from vlp.kernels.dropout import Dropout
from vlp.models.linear import Linear
from vlp.tasks.locations.head import WAVES, waves
from vlp.models.projector import gist

_REACH = 8  # frames on either side


class Timeline(nn.Module):
    """A frame's part holds what it shows, what has changed since the last, and how like its neighbours it is.

    The last looks the same at every boundary, whatever the scenes, so it is learned from a few hundred of them.
    """

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        features, width = spec.visual_width, spec.stack.width
        self.window = spec.config.window
        self.details = Linear(2 * features, width)
        self.likeness = Linear(2 * _REACH + 1, width)
        self.out = Linear(2 * width + WAVES, features)
        self.dropout = Dropout(spec.config.dropout)

    def forward(self, visual: VisualFeatures, lengths: Tensor, centre: Tensor) -> VisualFeatures:
        """`lengths` says how many of each window's frames are inside its video."""
        images, dtype = len(lengths), self.out.weight.dtype
        frames = as_frames(visual._replace(features=(visual.features - centre).to(dtype)), self.window)
        means, parts = gist(frames).unflatten(0, (images, -1)), frames.features.unflatten(0, (images, -1))
        change = parts.diff(dim=1, prepend=parts[:, :1]).abs()
        details = gelu(self.details(torch.cat([parts, change], dim=3))).amax(dim=2)
        numbers = torch.arange(self.window, device=lengths.device)
        valid, times = numbers < lengths[:, None], ((numbers + 0.5) / self.window).expand(images, -1)
        likeness = gelu(self.likeness(4 * _band(normalize(means, dim=2) * valid[..., None]) - 2))
        cues = torch.cat([self.dropout(details), likeness, waves(times).to(details.dtype)], dim=2)
        features = centre + self.dropout(means) + self.out(cues)
        return VisualFeatures(features, whole_boxes(images, self.window).to(lengths.device), times, valid)


def _band(frames: Tensor) -> Tensor:
    """[images, frames, 2 × reach + 1]: each frame's product with those around it."""
    around = pad(frames @ frames.mT, (_REACH, _REACH)).unfold(2, 2 * _REACH + 1, 1)
    return around.diagonal(dim1=1, dim2=2).mT
