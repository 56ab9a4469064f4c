"""Temporal attention (Yao et al. 2015), which is also the decoder of HRNE and of Show, Attend and Tell."""

import torch
from torch import Tensor

from vlp.models.classic.encoders import EncoderOutput
from vlp.models.classic.layers import AdditiveAttention, Lstm
from vlp.models.classic.recurrent import Carry, Memory, Recurrent, Step
from vlp.models.linear import Linear


class Decoder(Recurrent):
    """Before each token the LSTM attends to the frames. To use the paper's 3D CNN, give its stored features."""

    def build(self) -> None:
        self.initial = Linear(self.width, 2 * self.width)
        self.attention = AdditiveAttention(self.width)
        self.lstm = Lstm(2 * self.width, self.width)
        self.deep_output = Linear(2 * self.width, self.width)

    def begin(self, encoded: EncoderOutput) -> tuple[Memory, Carry]:
        cell = self.initial(encoded.pooled[:, None]).tanh().chunk(2, dim=2)
        return (encoded.visual_tokens, self.attention.keys(encoded.visual_tokens), encoded.valid), cell

    def advance(self, token: Tensor, memory: Memory, carry: Carry) -> Step:
        visual_tokens, keys, valid = memory
        scores = self.attention(carry[0], keys, valid)
        context, auxiliary = self.context(scores, visual_tokens, carry[0])
        hidden, cell_state = self.lstm([token, context], carry)
        output = token + self.deep_output(torch.cat([hidden, context], dim=2))
        return Step(output, (hidden, cell_state), auxiliary)

    def context(self, scores: Tensor, visual_tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return what the LSTM attends to with these `scores`, and whatever `penalty` needs of this step."""
        return scores.softmax(dim=2) @ visual_tokens, None
