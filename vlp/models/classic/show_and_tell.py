"""Show and Tell (Vinyals et al. 2015)."""

from torch import Tensor

from vlp.models.classic.encoders import EncoderOutput
from vlp.models.classic.layers import Lstm
from vlp.models.classic.recurrent import Carry, Memory, Recurrent, Step


class Decoder(Recurrent):
    """The pooled image is the LSTM's first input, before the start token, and is never seen again."""

    def build(self) -> None:
        self.lstm = Lstm(self.width, self.width)

    def begin(self, encoded: EncoderOutput) -> tuple[Memory, Carry]:
        image = encoded.pooled[:, None]
        return (), self.lstm([image], self.lstm.empty(image))

    def advance(self, token: Tensor, memory: Memory, carry: Carry) -> Step:
        cell = self.lstm([token], carry)
        return Step(cell[0], cell)
