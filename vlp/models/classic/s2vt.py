"""S2VT (Venugopalan et al., ICCV 2015)."""

from typing import Any

import torch
from torch import Tensor, nn

from vlp.data.media.tensors import VisualFeatures
from vlp.models.classic.encoders import EncoderOutput, encoder_for
from vlp.models.classic.layers import Lstm, normalised
from vlp.models.classic.recurrent import Carry, Memory, Recurrent, Step


class StackedLstm(nn.Module):
    """Two LSTMs, which read the frames and then the text with the same weights. The absent input is zeros.

    Unlike in the paper, the first LSTM's outputs are normalised.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = Lstm(width, width), Lstm(2 * width, width)

    def read_frames(self, frames: Tensor, valid: Tensor) -> Carry:
        """Return both LSTMs' states after the last frame."""
        outputs, first = self.first.run(frames, valid)
        _, second = self.second.run(torch.cat([torch.zeros_like(outputs), normalised(outputs)], dim=2), valid)
        return tuple(state[:, None] for state in first + second)

    def forward(self, token: Tensor, carry: Carry) -> Carry:
        """Return both LSTMs' states after one more token."""
        first = self.first([torch.zeros_like(token)], carry[:2])
        return first + self.second([token, normalised(first[0])], carry[2:])


class Decoder(Recurrent):
    """Each stream has a stacked LSTM: one for the appearance features, and one for stored flow features, if any.

    The paper trains the two apart and mixes their probabilities. Here they are trained together, and a learned weight
    mixes their outputs.
    """

    def build(self) -> None:
        flow = self.spec.flow_width
        self.projector = encoder_for(self.spec, self.spec.feature_width - flow)
        self.encoder = encoder_for(self.spec, flow) if flow else None
        self.stacks: Any = nn.ModuleList(StackedLstm(self.width) for _ in range(2 if flow else 1))
        self.shares = nn.Parameter(torch.zeros(len(self.stacks)))

    def encode(self, visual: VisualFeatures) -> EncoderOutput:
        """Encode each stream, and concatenate the two vectors of each frame."""
        appearance = self.projector(visual)
        if not self.encoder:
            return appearance
        flow_features = (visual.features - self.projector.centre)[..., self.projector.columns :]
        flow = self.encoder(visual._replace(features=flow_features))
        frames = torch.cat([appearance.visual_tokens, flow.visual_tokens], dim=2)
        return appearance._replace(visual_tokens=frames, pooled=appearance.pooled + flow.pooled)

    def begin(self, encoded: EncoderOutput) -> tuple[Memory, Carry]:
        carry: Carry = ()
        for stack, frames in zip(self.stacks, encoded.visual_tokens.split(self.width, dim=2), strict=True):
            carry += stack.read_frames(frames, encoded.valid)
        return (), carry

    def advance(self, token: Tensor, memory: Memory, carry: Carry) -> Step:
        next_carry: Carry = ()
        outputs = []
        for stream, stack in enumerate(self.stacks):
            states = stack(token, carry[4 * stream : 4 * stream + 4])  # Each of its two LSTMs has two states.
            next_carry += states
            outputs.append(states[2])
        return Step((torch.stack(outputs, dim=3) * self.shares.softmax(dim=0)).sum(dim=3), next_carry)
