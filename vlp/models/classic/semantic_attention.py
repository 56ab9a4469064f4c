"""Semantic attention (You et al. 2016)."""

import torch
from torch import Tensor, nn

from vlp.data.batch import PackedText
from vlp.models.classic.encoders import Seen
from vlp.models.classic.layers import Lstm
from vlp.models.classic.recurrent import Carry, Memory, Recurrent, Step
from vlp.models.linear import Linear

ATTRIBUTES, WEIGHT = 10, 0.5


class Decoder(Recurrent):
    """The image is fed once. After that the input and the output each attend to its predicted attribute words.

    The paper detects those with separate networks. Here a bag-of-words predictor is trained alongside, and the
    attributes are the words that it finds most likelier than usual. The attention weights are not regularised.
    """

    def build(self) -> None:
        self.predictor, self.lstm = Linear(self.width, self.width), Lstm(self.width, self.width)
        self.input_keys, self.output_keys = Linear(self.width, self.width), Linear(self.width, self.width)
        self.input_share, self.output_share = (nn.Parameter(torch.full((self.width,), 0.5)) for _ in range(2))

    def bag_of_words(self, seen: Seen) -> Tensor:
        return self.lm_head(self.predictor(seen.pooled)).float().log_softmax(dim=1)

    @torch.no_grad()
    def attributes(self, seen: Seen) -> Tensor:
        """[images, ATTRIBUTES] tokens"""
        log_probs = self.bag_of_words(seen)
        gains = log_probs.exp() * (log_probs - self.lm_head.bias.log_softmax(dim=0))
        return gains.nan_to_num(-1).topk(ATTRIBUTES).indices

    def begin(self, seen: Seen) -> tuple[Memory, Carry]:
        image, words = seen.pooled[:, None], self.embed(self.attributes(seen))
        keys = self.input_keys(words).mT * self.width**-0.5, self.output_keys(words.tanh()).mT * self.width**-0.5
        return (words, words.tanh(), *keys), self.lstm([image], self.lstm.empty(image))

    def advance(self, word: Tensor, memory: Memory, carry: Carry) -> Step:
        words, squashed, input_keys, output_keys = memory
        cell = self.lstm([word + self.input_share * ((word @ input_keys).softmax(dim=2) @ words)], carry)
        return Step(cell[0] + self.output_share * ((cell[0] @ output_keys).softmax(dim=2) @ squashed), cell)

    def penalty(self, notes: None, losses: Tensor, seen: Seen, text: PackedText) -> Tensor:
        log_probs = self.bag_of_words(seen)
        places = text.image_of_tokens[text.target_indices] * log_probs.shape[1] + text.targets.clamp(min=0)
        return -WEIGHT * (log_probs.flatten().index_select(0, places).nan_to_num(neginf=0) * text.weights).sum()
