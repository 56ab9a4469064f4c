"""Semantic attention (You et al. 2016)."""

import torch
from torch import Tensor, nn

from vlp.data.batch import PackedText
from vlp.models.classic.encoders import EncoderOutput
from vlp.models.classic.layers import Lstm
from vlp.models.classic.recurrent import Carry, Memory, Recurrent, Step
from vlp.models.linear import Linear

ATTRIBUTES = 10
BAG_OF_WORDS_WEIGHT = 0.5


class Decoder(Recurrent):
    """The image is fed once. After that the input and the output each attend to its predicted attribute words.

    The paper detects those with separate networks. Here a bag-of-words predictor is trained alongside, and the
    attributes are the words whose probability the image raises most. The attention weights are not regularised.
    """

    def build(self) -> None:
        self.predictor, self.lstm = Linear(self.width, self.width), Lstm(self.width, self.width)
        self.input_keys, self.output_keys = Linear(self.width, self.width), Linear(self.width, self.width)
        self.input_share, self.output_share = (nn.Parameter(torch.full((self.width,), 0.5)) for _ in range(2))

    def bag_of_words(self, encoded: EncoderOutput) -> Tensor:
        """Return each token's log-probability of being in the image's caption: [images, vocabulary]."""
        return self.lm_head(self.predictor(encoded.pooled)).float().log_softmax(dim=1)

    @torch.no_grad()
    def attributes(self, encoded: EncoderOutput) -> Tensor:
        """Return the tokens that each image makes likelier than the LM head's prior does: [images, ATTRIBUTES]."""
        log_probs = self.bag_of_words(encoded)
        log_prior = self.lm_head(hidden=None).log_softmax(dim=0)
        gains = log_probs.exp() * (log_probs - log_prior)
        return gains.nan_to_num(-1).topk(ATTRIBUTES).indices

    def begin(self, encoded: EncoderOutput) -> tuple[Memory, Carry]:
        image, attributes = encoded.pooled[:, None], self.embed(self.attributes(encoded))
        input_keys = self.input_keys(attributes).mT * self.width**-0.5
        output_keys = self.output_keys(attributes.tanh()).mT * self.width**-0.5
        return (attributes, attributes.tanh(), input_keys, output_keys), self.lstm([image], self.lstm.empty(image))

    def advance(self, token: Tensor, memory: Memory, carry: Carry) -> Step:
        input_values, output_values, input_keys, output_keys = memory
        input_context = (token @ input_keys).softmax(dim=2) @ input_values
        hidden, cell_state = self.lstm([token + self.input_share * input_context], carry)
        output_context = (hidden @ output_keys).softmax(dim=2) @ output_values
        return Step(hidden + self.output_share * output_context, (hidden, cell_state))

    def penalty(self, auxiliary: None, losses: Tensor, encoded: EncoderOutput, text: PackedText) -> Tensor:
        """Return the bag-of-words predictor's cross-entropy on the captions' tokens."""
        log_probs = self.bag_of_words(encoded)
        places = text.image_of_tokens[text.target_indices] * log_probs.shape[1] + text.targets.clamp(min=0)
        target_log_probs = log_probs.flatten().index_select(0, places).nan_to_num(neginf=0)
        return -BAG_OF_WORDS_WEIGHT * (target_log_probs * text.weights).sum()
