"""Show, Attend and Tell (Xu et al. 2015), with deterministic attention."""

import torch
from torch import Tensor

from vlp.data.batch import PackedText
from vlp.models.classic import temporal_attention
from vlp.models.classic.encoders import Seen
from vlp.models.linear import Linear

WEIGHT = 1.0


class Decoder(temporal_attention.Decoder):
    """A gate scales what is attended to. The doubly stochastic penalty has a sentence look at each part about once."""

    def build(self) -> None:
        super().build()
        self.gate = Linear(self.width, 1)

    def context(self, scores: Tensor, parts: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        weights = scores.softmax(dim=2)
        return self.gate(state).sigmoid() * (weights @ parts), weights

    def penalty(self, notes: Tensor, losses: Tensor, seen: Seen, text: PackedText) -> Tensor:
        sentences = torch.arange(int(text.sequence_ids.max()) + 1, device=notes.device)
        members = (text.sequence_of_targets == sentences[:, None]) & (text.weights > 0)  # [sentences, targets]
        attended = members.to(notes.dtype) @ notes.index_select(0, text.target_indices)
        valid = seen.valid[text.image_of_tokens[text.target_indices][members.int().argmax(dim=1)]]
        return WEIGHT * ((1 - attended.float()).square() * valid).sum()
