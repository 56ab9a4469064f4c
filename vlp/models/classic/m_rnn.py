"""m-RNN (Mao et al. 2014)."""

import torch
from torch import Tensor

from vlp.models.classic.encoders import EncoderOutput
from vlp.models.classic.recurrent import Carry, Memory, Recurrent, Step
from vlp.models.linear import Linear


class Decoder(Recurrent):
    """A plain ReLU recurrence reads only the text. The image joins its state and the token in a multimodal layer."""

    def build(self) -> None:
        self.second_embedding = Linear(self.width, self.width)
        self.recurrence = Linear(self.width, self.width, bias=False)
        self.multimodal = Linear(2 * self.width, self.width)
        self.image = Linear(self.width, self.width, bias=False)

    def begin(self, encoded: EncoderOutput) -> tuple[Memory, Carry]:
        image = self.image(encoded.pooled[:, None])
        return (image,), (torch.zeros_like(image),)

    def advance(self, token: Tensor, memory: Memory, carry: Carry) -> Step:
        token = self.second_embedding(token)
        state = (self.recurrence(carry[0]) + token).relu()
        joined = self.multimodal(torch.cat([token, state], dim=2)) + memory[0]
        output = 1.7159 * (joined * 2 / 3).tanh()  # This is LeCun's scaled tanh, as in the paper.
        return Step(output, (state,))
