"""Bottom-up and top-down attention (Anderson et al. 2018)."""

from torch import Tensor

from vlp.models.classic.encoders import EncoderOutput
from vlp.models.classic.layers import AdditiveAttention, Lstm
from vlp.models.classic.recurrent import Carry, Memory, Recurrent, Step
from vlp.models.linear import Linear


class Decoder(Recurrent):
    """The attention LSTM (`looking`) chooses where to attend, and the language LSTM (`writing`) predicts the token.

    The visual tokens are stored regions, or else pooled patches.
    """

    def build(self) -> None:
        self.looking = Lstm(2 * self.width, self.width)
        self.writing = Lstm(2 * self.width, self.width)
        self.image = Linear(self.width, 4 * self.width, bias=False)
        self.attention = AdditiveAttention(self.width)

    def begin(self, encoded: EncoderOutput) -> tuple[Memory, Carry]:
        image, keys = self.image(encoded.pooled[:, None]), self.attention.keys(encoded.visual_tokens)
        carry = self.looking.empty(image) + self.writing.empty(image)
        return (encoded.visual_tokens, keys, encoded.valid, image), carry

    def advance(self, token: Tensor, memory: Memory, carry: Carry) -> Step:
        visual_tokens, keys, valid, image = memory
        attention_cell, language_cell = carry[:2], carry[2:]
        attention_cell = self.looking([token, language_cell[0]], attention_cell, image)
        context = self.attention(attention_cell[0], keys, valid).softmax(dim=2) @ visual_tokens
        language_cell = self.writing([context, attention_cell[0]], language_cell)
        return Step(language_cell[0], attention_cell + language_cell)
