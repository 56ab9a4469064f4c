"""The meshed-memory transformer (Cornia et al. 2020)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vlp.models.classic import transformer
from vlp.models.classic.encoders import Seen
from vlp.models.classic.layers import in_heads
from vlp.models.linear import Linear
from vlp.models.spec import ModelSpec

SLOTS = 40


class MemoryLayer(transformer.EncoderLayer):
    """The parts also attend to learned keys and values, which are the same for every image."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        heads = spec.language_model.heads
        self.slots = nn.Parameter(0.3 * torch.randn(2, heads, SLOTS, spec.language_model.width // heads))

    def context(self, x: Tensor, seen: Seen) -> tuple[Tensor, ...]:
        *own, shown = super().context(x, seen)
        both = (
            torch.cat([one, slots.expand(len(x), -1, -1, -1).to(one.dtype)], dim=2)
            for one, slots in zip(own, self.slots, strict=True)
        )
        return (*both, pad(shown, (0, SLOTS), value=True))


class MeshedLayer(transformer.DecoderLayer):
    """The words attend to every layer of the encoder, and a gate weighs what each gives."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        width = spec.language_model.width
        self.gates = nn.ModuleList(Linear(2 * width, width) for _ in range(spec.architecture.depth))

    def remember(self, encoded: list[Tensor]) -> transformer.Projected:
        return tuple(one for level in encoded for one in self.cross.project(level))

    def look(self, x: Tensor, memory: transformer.Projected, valid: Tensor) -> Tensor:
        query, mask = in_heads(self.cross.query(x), self.cross.heads), valid[:, None, None]
        levels = (
            self.cross.out(self.cross.attend(query, *pair, mask))
            for pair in zip(memory[::2], memory[1::2], strict=True)
        )
        gated = [gate(torch.cat([x, one], dim=2)).sigmoid() * one for gate, one in zip(self.gates, levels, strict=True)]
        return torch.stack(gated).sum(dim=0) * len(gated) ** -0.5


class Decoder(transformer.Decoder):
    encoder_layer, decoder_layer = MemoryLayer, MeshedLayer
