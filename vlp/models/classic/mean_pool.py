"""Mean pooling (Venugopalan et al., NAACL 2015)."""

from torch import Tensor

from vlp.models.classic import lrcn
from vlp.models.classic.recurrent import Carry, Memory, Step


class Decoder(lrcn.Decoder):
    """Two LSTMs, of which the first gets the mean of the frames at every step. The frames' order is lost."""

    def advance(self, token: Tensor, memory: Memory, carry: Carry) -> Step:
        first = self.first([token], carry[:2], memory[0])
        second = self.second([first[0]], carry[2:])
        return Step(second[0], first + second)
