"""Show, Attend and Tell (Xu et al. 2015), with deterministic attention."""

import torch
from torch import Tensor

from vlp.data.batch import PackedText
from vlp.models.classic import temporal_attention
from vlp.models.classic.encoders import EncoderOutput
from vlp.models.linear import Linear

PENALTY_WEIGHT = 1.0


class Decoder(temporal_attention.Decoder):
    """A gate scales the context, and a penalty has each caption attend to each visual token about once in all."""

    def build(self) -> None:
        super().build()
        self.gate = Linear(self.width, 1)

    def context(self, scores: Tensor, visual_tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        weights = scores.softmax(dim=2)
        return self.gate(hidden).sigmoid() * (weights @ visual_tokens), weights

    def penalty(self, auxiliary: Tensor, losses: Tensor, encoded: EncoderOutput, text: PackedText) -> Tensor:
        """Return the doubly stochastic penalty, from each packed token's attention weights in `auxiliary`."""
        sequences = torch.arange(int(text.sequence_ids.max()) + 1, device=auxiliary.device)
        in_sequence = (text.sequence_of_targets == sequences[:, None]) & (text.weights > 0)  # [sequences, targets]
        total_attention = in_sequence.to(auxiliary.dtype) @ auxiliary.index_select(0, text.target_indices)
        first_targets = in_sequence.int().argmax(dim=1)
        images = text.image_of_tokens[text.target_indices][first_targets]
        return PENALTY_WEIGHT * ((1 - total_attention.float()).square() * encoded.valid[images]).sum()
