"""LRCN (Donahue et al. 2015), in its factored two-layer form."""

from torch import Tensor

from vlp.models.classic.encoders import EncoderOutput
from vlp.models.classic.layers import Lstm
from vlp.models.classic.recurrent import Carry, Memory, Recurrent, Step
from vlp.models.linear import Linear


class Decoder(Recurrent):
    """The first LSTM reads only the text. The image joins at the second, at every step."""

    def build(self) -> None:
        self.first, self.second = Lstm(self.width, self.width), Lstm(self.width, self.width)
        self.image = Linear(self.width, 4 * self.width, bias=False)

    def begin(self, encoded: EncoderOutput) -> tuple[Memory, Carry]:
        image = self.image(encoded.pooled[:, None])
        return (image,), self.first.empty(image) + self.second.empty(image)

    def advance(self, token: Tensor, memory: Memory, carry: Carry) -> Step:
        first = self.first([token], carry[:2])
        second = self.second([first[0]], carry[2:], memory[0])
        return Step(second[0], first + second)
