"""The object relation transformer (Herdade et al. 2019)."""

import math

import torch
from torch import Tensor

from vlp.models.classic import transformer
from vlp.models.classic.encoders import Seen
from vlp.models.linear import Linear
from vlp.models.spec import ModelSpec

_FREQUENCIES = 8


class GeometricLayer(transformer.EncoderLayer):
    """Each attention weight is multiplied by a function of the two boxes' relative place and size."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.geometry = Linear(4 * 2 * _FREQUENCIES, spec.language_model.heads)

    def context(self, x: Tensor, seen: Seen) -> tuple[Tensor, ...]:
        keys, values, shown = super().context(x, seen)
        weights = self.geometry(_relations(seen.boxes).to(x.dtype)).relu().permute(0, 3, 1, 2)
        return keys, values, weights.clamp(min=1e-6).log().masked_fill(~shown, -math.inf).to(keys.dtype)


class Decoder(transformer.Decoder):
    """The boxes are those of stored regions, or else of the grid's cells."""

    encoder_layer = GeometricLayer
    needs_boxes = True


def _relations(boxes: Tensor) -> Tensor:
    """[images, parts, parts, waves] of the logarithms of each pair's distances and ratios."""
    middles, sizes = (boxes[..., :2] + boxes[..., 2:]) / 2, (boxes[..., 2:] - boxes[..., :2]).clamp(min=1e-3)
    distances = ((middles[:, :, None] - middles[:, None]).abs() / sizes[:, :, None]).clamp(min=1e-3)
    logs = torch.cat([distances, sizes[:, None] / sizes[:, :, None]], dim=3).log()
    angles = (100 * logs[..., None] / 1000 ** (torch.arange(_FREQUENCIES, device=boxes.device) / _FREQUENCIES)).flatten(
        3
    )
    return torch.cat([angles.sin(), angles.cos()], dim=3)
