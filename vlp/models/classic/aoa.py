"""Attention on attention (Huang et al. 2019)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import glu

from vlp.models.attention import DotProductAttention
from vlp.models.classic.encoders import Seen
from vlp.models.classic.layers import Lstm, halves_in_heads, in_heads
from vlp.models.classic.recurrent import Carry, Memory, Recurrent, Step
from vlp.models.linear import Linear
from vlp.models.masks import padding_mask
from vlp.models.projector import masked_mean


class AttentionOnAttention(nn.Module):
    """Multi-head attention, and then a gate on its result by how well that fits the query."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.query, self.keys = heads, Linear(width, width), Linear(width, 2 * width)
        self.attend = DotProductAttention()
        self.information_and_gate = Linear(2 * width, 2 * width)

    def project(self, parts: Tensor) -> tuple[Tensor, ...]:
        return halves_in_heads(self.keys(parts), self.heads)

    def forward(self, query: Tensor, keys: Tensor, values: Tensor, valid: Tensor) -> Tensor:
        attended = self.attend(in_heads(self.query(query), self.heads), keys, values, padding_mask(valid))
        return glu(self.information_and_gate(torch.cat([attended, query], dim=2)))


class Decoder(Recurrent):
    """It refines the parts in `--model.depth` layers (the paper has 6), and an LSTM then attends to them."""

    def build(self) -> None:
        heads, depth = self.spec.language_model.heads, self.spec.architecture.depth
        self.encoder = nn.ModuleList(AttentionOnAttention(self.width, heads) for _ in range(depth))
        self.norms = nn.ModuleList(nn.LayerNorm(self.width) for _ in range(depth))
        self.lstm, self.attention = Lstm(2 * self.width, self.width), AttentionOnAttention(self.width, heads)

    def begin(self, seen: Seen) -> tuple[Memory, Carry]:
        parts = seen.parts
        for layer, norm in zip(self.encoder, self.norms, strict=True):
            parts = norm(parts + self.dropout(layer(parts, *layer.project(parts), seen.valid)))  # type: ignore[operator]
        image = (seen.pooled + masked_mean(parts, seen.valid))[:, None]
        return (*self.attention.project(parts), seen.valid, image), (*self.lstm.empty(image), torch.zeros_like(image))

    def advance(self, word: Tensor, memory: Memory, carry: Carry) -> Step:
        cell = self.lstm([word, memory[3] + carry[2]], carry[:2])
        context = self.attention(cell[0], *memory[:3])
        return Step(context, (*cell, context))
