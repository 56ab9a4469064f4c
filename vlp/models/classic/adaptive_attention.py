"""Adaptive attention (Lu et al. 2017)."""

import torch
from torch import Tensor

from vlp.models.classic.encoders import EncoderOutput
from vlp.models.classic.layers import AdditiveAttention, Lstm
from vlp.models.classic.recurrent import Carry, Memory, Recurrent, Step
from vlp.models.linear import Linear


class Decoder(Recurrent):
    """Beside the visual tokens the LSTM can attend to a sentinel, made of its own cell state.

    It does so for words that need no picture.
    """

    def build(self) -> None:
        self.lstm = Lstm(self.width, self.width)
        self.image = Linear(self.width, 5 * self.width, bias=False)  # This feeds four LSTM gates and the sentinel's.
        self.gate = Linear(2 * self.width, self.width)
        self.sentinel_key = Linear(self.width, self.width)
        self.attention = AdditiveAttention(self.width)

    def begin(self, encoded: EncoderOutput) -> tuple[Memory, Carry]:
        for_lstm, for_gate = self.image(encoded.pooled[:, None]).split([4 * self.width, self.width], dim=2)
        keys = self.attention.keys(encoded.visual_tokens)
        return (encoded.visual_tokens, keys, encoded.valid, for_lstm, for_gate), self.lstm.empty(for_lstm)

    def advance(self, token: Tensor, memory: Memory, carry: Carry) -> Step:
        visual_tokens, keys, valid, for_lstm, for_gate = memory
        hidden, cell_state = self.lstm([token], carry, for_lstm)
        gate = (self.gate(torch.cat([token, carry[0]], dim=2)) + for_gate).sigmoid()
        sentinel = gate * cell_state.tanh()
        query = self.attention.query(hidden)
        visual_scores = self.attention.scores(query, keys, valid)
        sentinel_score = self.attention.score((self.sentinel_key(sentinel) + query).tanh())
        weights = torch.cat([visual_scores, sentinel_score], dim=2).softmax(dim=2)
        visual_weights, sentinel_weight = weights.split([visual_tokens.shape[1], 1], dim=2)
        output = hidden + visual_weights @ visual_tokens + sentinel_weight * sentinel
        return Step(output, (hidden, cell_state), sentinel_weight)
