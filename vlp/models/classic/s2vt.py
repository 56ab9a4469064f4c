"""S2VT (Venugopalan et al., ICCV 2015)."""

from typing import Any

import torch
from torch import Tensor, nn

from vlp.data.media.tensors import VisualFeatures
from vlp.models.classic.encoders import Seen, encoder_for
from vlp.models.classic.layers import Lstm, normalised
from vlp.models.classic.recurrent import Carry, Memory, Recurrent, Step


class Stack(nn.Module):
    """Two LSTMs, with the same weights for reading frames and for writing words. Each gets zeros for the other.

    Unlike the paper's, the first one's outputs are normalised.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = Lstm(width, width), Lstm(2 * width, width)

    def read(self, frames: Tensor, valid: Tensor) -> Carry:
        outputs, first = self.first.run(frames, valid)
        _, second = self.second.run(torch.cat([torch.zeros_like(outputs), normalised(outputs)], dim=2), valid)
        return tuple(one[:, None] for one in first + second)

    def write(self, word: Tensor, carry: Carry) -> Carry:
        first = self.first([torch.zeros_like(word)], carry[:2])
        return first + self.second([word, normalised(first[0])], carry[2:])


class Decoder(Recurrent):
    """Stored flow features get a second stack. The paper trains the two apart and mixes their words' probabilities;
    here they are trained as one, and their outputs are mixed by a learned weight.
    """

    def build(self) -> None:
        flow = self.spec.flow_width
        self.projector = encoder_for(self.spec, self.spec.feature_width - flow)
        self.encoder = encoder_for(self.spec, flow) if flow else None
        self.stacks: Any = nn.ModuleList(Stack(self.width) for _ in range(2 if flow else 1))
        self.shares = nn.Parameter(torch.zeros(len(self.stacks)))

    def encode(self, visual: VisualFeatures) -> Seen:
        """Each stream's frames lie side by side."""
        seen = self.projector(visual)
        if not self.encoder:
            return seen
        flow = (visual.features - self.projector.centre)[..., self.projector.columns :]
        other = self.encoder(visual._replace(features=flow))
        return seen._replace(parts=torch.cat([seen.parts, other.parts], dim=2), pooled=seen.pooled + other.pooled)

    def begin(self, seen: Seen) -> tuple[Memory, Carry]:
        streams = zip(self.stacks, seen.parts.split(self.width, dim=2), strict=True)
        return (), tuple(one for stack, frames in streams for one in stack.read(frames, seen.valid))

    def advance(self, word: Tensor, memory: Memory, carry: Carry) -> Step:
        carry = tuple(
            one for at, stack in enumerate(self.stacks) for one in stack.write(word, carry[4 * at : 4 * at + 4])
        )
        return Step((torch.stack(carry[2::4], dim=3) * self.shares.softmax(dim=0)).sum(dim=3), carry)
