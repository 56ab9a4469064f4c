"""The head that gives a model tokens for times, and shows it a window of a long video as one visual token a frame."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, normalize, pad

from vlp.data.media.tensors import VisualFeatures, as_frames, whole_boxes
from vlp.models.heads import Head
from vlp.models.network import Network
from vlp.models.projector import dtype_of, global_feature
from vlp.models.spec import ModelSpec
from vlp.tasks.locations.head import LocationHead
from vlp.tasks.locations.layers import FOURIER_WIDTH, fourier_features
from vlp.tasks.locations.tokens import SPAN

_NEIGHBOURS = 8  # A frame is compared with this many on either side.


class EventHead(LocationHead):
    """The model searches `window` frames at once, taken at `fps`. It reads `context_tokens` of the paragraph so far."""

    name = "events"
    if_missing = "this model has not learned to find events; finetune it with `vlp finetune dense`"

    def __init__(self, spec: ModelSpec, window: int, fps: float, context_tokens: int) -> None:
        super().__init__(spec, SPAN, window, window=window, fps=fps, context_tokens=context_tokens)
        self.window, self.fps, self.context_tokens = window, fps, context_tokens
        self.timeline = Timeline(spec, window)

    def continues(self, old: Head) -> bool:
        return old.settings["window"] == self.window


def as_timeline(network: Network, windows: VisualFeatures, lengths: Sequence[int]) -> VisualFeatures:
    """Turn windows into one feature a frame. `lengths` says how many of each one's frames are inside its video."""
    inside = torch.tensor(lengths).to(windows.features.device, non_blocking=True)
    return EventHead.of(network).timeline(windows, inside, network.projector.centre)


class Timeline(nn.Module):
    """A frame's feature holds what it shows, what has changed since the last, and how like its neighbours it is.

    That likeness looks the same at every boundary, whatever the scenes, so a few hundred boundaries teach it.
    """

    def __init__(self, spec: ModelSpec, window: int) -> None:
        super().__init__()
        feature_width, width = spec.feature_width, spec.language_model.width
        self.window = window
        self.details = nn.Linear(2 * feature_width, width)
        self.likeness = nn.Linear(2 * _NEIGHBOURS + 1, width)
        self.out = nn.Linear(2 * width + FOURIER_WIDTH, feature_width)
        self.dropout = nn.Dropout(0.0)

    def forward(self, visual: VisualFeatures, lengths: Tensor, centre: Tensor) -> VisualFeatures:
        """Turn [windows, frames × tokens a frame, width] into [windows, frames, width]."""
        windows = len(lengths)
        frames = as_frames(visual._replace(features=(visual.features - centre).to(dtype_of(self))), self.window)
        means = global_feature(frames).unflatten(0, (windows, -1))
        patches = frames.features.unflatten(0, (windows, -1))
        change = patches.diff(dim=1, prepend=patches[:, :1]).abs()
        details = gelu(self.details(torch.cat([patches, change], dim=3))).amax(dim=2)

        numbers = torch.arange(self.window, device=lengths.device)
        valid = numbers < lengths[:, None]
        times = ((numbers + 0.5) / self.window).expand(windows, -1)
        cosines = _products_with_neighbours(normalize(means, dim=2) * valid[..., None])
        likeness = gelu(self.likeness(4 * cosines - 2))
        evidence = torch.cat([self.dropout(details), likeness, fourier_features(times).to(details.dtype)], dim=2)
        features = centre + self.dropout(means) + self.out(evidence)
        return VisualFeatures(features, whole_boxes(windows, self.window).to(lengths.device), times, valid)


def _products_with_neighbours(frames: Tensor) -> Tensor:
    """Return each frame's dot product with those around it: [windows, frames, 2 × neighbours + 1]."""
    around = pad(frames @ frames.mT, (_NEIGHBOURS, _NEIGHBOURS)).unfold(2, 2 * _NEIGHBOURS + 1, 1)
    return around.diagonal(dim1=1, dim2=2).mT
