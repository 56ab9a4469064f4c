"""What a baseline's decoder is shown of an image or a clip."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from vlp.data.media.tensors import VisualFeatures, whole_boxes
from vlp.models.classic.layers import Lstm, normalised
from vlp.models.linear import Linear
from vlp.models.projector import BOX_ENCODING_WIDTH, dtype_of, encode_boxes, global_feature, masked_mean
from vlp.models.spec import ModelSpec


class Seen(NamedTuple):
    parts: Tensor  # [images, parts, width]
    valid: Tensor  # bool [images, parts]
    boxes: Tensor  # [images, parts, 4]
    pooled: Tensor  # [images, width]


class Parts(nn.Module):
    """Regions, or the cells of a grid, as a set: nothing says where or when each is. Pooled is a ViT's class token."""

    centre: Tensor

    def __init__(self, spec: ModelSpec, columns: int) -> None:
        """It reads that many of the features' first `columns`."""
        super().__init__()
        width, self.columns = spec.language_model.width, columns
        self.register_buffer("centre", torch.zeros(spec.feature_width))
        self.part = nn.Sequential(Linear(columns, width), nn.LayerNorm(width), nn.ReLU())
        self.whole = nn.Sequential(Linear(columns, width), nn.LayerNorm(width))
        self.dropout = nn.Dropout(0.0)

    def forward(self, visual: VisualFeatures) -> Seen:
        visual = self.centred(visual)
        parts, pooled = self.part(visual.features), self.whole(self.dropout(global_feature(visual)))
        return Seen(self.dropout(parts), visual.shown, visual.boxes, pooled)

    def centred(self, visual: VisualFeatures) -> VisualFeatures:
        features = visual.features[..., : self.columns] - self.centre[: self.columns]
        return visual._replace(features=features.to(dtype_of(self)))


class Frames(Parts):
    """A vector for each frame, which does not say when it is. Pooled is their mean.

    The papers take a CNN's fully connected layer, which knows where things are. Here each cell is told its place.
    """

    def __init__(self, spec: ModelSpec, columns: int) -> None:
        super().__init__(spec, columns)
        self.place = Linear(BOX_ENCODING_WIDTH, spec.language_model.width)

    def forward(self, visual: VisualFeatures) -> Seen:
        visual = self.centred(visual)
        features, whole = visual.features, visual.whole[:, None]
        members = _members(visual)  # [clips, frames, parts]
        cells = self.part(features) * self.place(encode_boxes(visual.boxes).to(features.dtype))
        wholes = torch.where((members & whole).any(dim=2, keepdim=True), members & whole, members)
        frames = _means(cells, members) + self.whole(self.dropout(_means(features, wholes)))
        valid = members.any(dim=2)
        return Seen(frames, valid, whole_boxes(*valid.shape).to(valid.device), masked_mean(frames, valid))


class Chunks(Frames):
    """HRNE (Pan et al. 2016): an LSTM over each short chunk of frames, and another over the chunks' means.

    A chunk has √frames frames, not 8, and the encoder has none of the paper's optional attention.
    """

    def __init__(self, spec: ModelSpec, columns: int) -> None:
        super().__init__(spec, columns)
        width, self.size = spec.language_model.width, max(2, math.ceil(math.sqrt(spec.architecture.frames)))
        self.within, self.across = Lstm(width, width), Lstm(width, width)

    def forward(self, visual: VisualFeatures) -> Seen:
        frames, valid, *_ = super().forward(visual)
        clips, spare = len(frames), -frames.shape[1] % self.size
        frames, valid = pad(frames, (0, 0, 0, spare)).reshape(-1, self.size, frames.shape[2]), pad(valid, (0, spare))
        inside = valid.view(-1, self.size)
        chunks = masked_mean(self.within.run(frames, inside)[0], inside).unflatten(0, (clips, -1))
        valid = inside.any(dim=1).view(clips, -1)
        # Normalised, or two LSTMs' small outputs would leave the decoder next to nothing at the start.
        chunks, (last, _) = self.across.run(normalised(chunks), valid)
        chunks, last = normalised(chunks), normalised(last)
        return Seen(chunks, valid, whole_boxes(*valid.shape).to(valid.device), last)


def encoder_for(spec: ModelSpec, columns: int) -> Parts:
    return {"parts": Parts, "frames": Frames, "chunks": Chunks}[spec.architecture.encoder](spec, columns)


def _members(visual: VisualFeatures) -> Tensor:
    """A frame is a run of parts that have the same time."""
    if visual.times is None:
        return visual.shown[:, None]
    frame = ((visual.times.diff(dim=1, prepend=visual.times[:, :1]) != 0) & visual.shown).cumsum(dim=1)
    return one_hot(frame).mT.bool() & visual.shown[:, None]


def _means(parts: Tensor, members: Tensor) -> Tensor:
    shares = members.to(parts.dtype)
    return shares / shares.sum(dim=2, keepdim=True).clamp(min=1) @ parts
