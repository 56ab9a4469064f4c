"""X-Linear attention (Pan et al. 2020), as in X-LAN."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import glu

from vlp.models.classic.encoders import Seen
from vlp.models.classic.layers import Lstm, halves_in_heads
from vlp.models.classic.recurrent import Carry, Memory, Recurrent, Step
from vlp.models.linear import Linear


class XLinear(nn.Module):
    """The product of a query and each key says both which parts to attend to, and which channels."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, each = heads, width // heads
        self.for_parts, self.for_query = (
            nn.Sequential(Linear(width, 2 * width), nn.ELU(), nn.LayerNorm(2 * width)) for _ in range(2)
        )
        self.mixed, self.spatial, self.channels = Linear(each, each), Linear(each, 1, bias=False), Linear(each, each)

    def project(self, parts: Tensor) -> tuple[Tensor, ...]:
        return halves_in_heads(self.for_parts(parts), self.heads)

    def forward(self, query: Tensor, keys: Tensor, values: Tensor, valid: Tensor) -> Tensor:
        for_keys, for_values = halves_in_heads(self.for_query(query), self.heads)
        mixed = self.mixed(for_keys[:, :, :, None] * keys[:, :, None]).relu()  # [images, heads, beams, parts, each]
        shown = valid[:, None, None]
        spatial = self.spatial(mixed)[..., 0].masked_fill(~shown, -math.inf).softmax(dim=3)
        mean = (mixed * shown[..., None]).sum(dim=3) / shown.sum(dim=3, keepdim=True)
        return (self.channels(mean).sigmoid() * (spatial @ values) * for_values).transpose(1, 2).flatten(2)


class _Refiner(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention, self.update, self.norm = XLinear(width, heads), Linear(2 * width, width), nn.LayerNorm(width)

    def forward(self, query: Tensor, parts: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        attended = self.attention(query, *self.attention.project(parts), valid)
        return attended, self.norm(parts + self.update(torch.cat([attended.expand_as(parts), parts], dim=2)).relu())


class Decoder(Recurrent):
    """The encoder has `--model.depth` blocks (the paper has 4). Keys and values are refined as one."""

    def build(self) -> None:
        heads, depth = self.spec.language_model.heads, self.spec.architecture.depth
        self.encoder = nn.ModuleList(_Refiner(self.width, heads) for _ in range(depth))
        self.image = Linear((depth + 1) * self.width, self.width)
        self.lstm, self.attention = Lstm(2 * self.width, self.width), XLinear(self.width, heads)
        self.context = Linear(2 * self.width, 2 * self.width)

    def begin(self, seen: Seen) -> tuple[Memory, Carry]:
        wholes, parts = [seen.pooled[:, None]], seen.parts
        for layer in self.encoder:
            whole, parts = layer(wholes[-1], parts, seen.valid)
            wholes.append(whole)
        image = self.image(torch.cat(wholes, dim=2))
        return (*self.attention.project(parts), seen.valid, image), (*self.lstm.empty(image), torch.zeros_like(image))

    def advance(self, word: Tensor, memory: Memory, carry: Carry) -> Step:
        cell = self.lstm([word, memory[3] + carry[2]], carry[:2])
        context = glu(self.context(torch.cat([self.attention(cell[0], *memory[:3]), cell[0]], dim=2)))
        return Step(context, (*cell, context))
