"""Show, Attend and Tell (Xu et al. 2015), with stochastic attention."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from vlp.data.batch import PackedText
from vlp.models.classic import temporal_attention
from vlp.models.classic.encoders import Seen
from vlp.models.linear import Linear

REWARD_WEIGHT, ENTROPY_WEIGHT = 0.1, 0.01


class Decoder(temporal_attention.Decoder):
    """Looks at one part a word: in use the likeliest, and in training a sampled one or, half the time, their mean.

    REINFORCE rewards a choice with its own word's log-likelihood, not the sentence's. The baseline is predicted from
    the LSTM's state, since the paper's moving average would be state that depends on the number of ranks.
    """

    def build(self) -> None:
        super().build()
        self.baseline = Linear(self.width, 1)

    def context(self, scores: Tensor, parts: Tensor, state: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.training:
            return parts.take_along_dim(scores.argmax(dim=2, keepdim=True), dim=1), None
        odds = scores.float().softmax(dim=2)
        log_odds = odds.clamp(min=1e-20).log()
        chosen = one_hot((odds / torch.empty_like(odds).exponential_()).argmax(dim=2), odds.shape[2])
        sampled = torch.rand_like(odds[..., :1]) < 0.5
        notes = [
            (log_odds * chosen * sampled).sum(dim=2),
            -(odds * log_odds).sum(dim=2),
            self.baseline(state.detach())[..., 0],
        ]
        return torch.where(sampled, chosen, odds).to(parts.dtype) @ parts, torch.stack(notes, dim=2)

    def penalty(self, notes: Tensor, losses: Tensor, seen: Seen, text: PackedText) -> Tensor:
        """It is worth 0, and is there for its gradient."""
        log_odds, entropy, expected = notes.index_select(0, text.target_indices).unbind(1)
        surprise = losses.detach() - expected
        terms = REWARD_WEIGHT * (surprise.detach() * log_odds + surprise.square() / 2) - ENTROPY_WEIGHT * entropy
        total = (terms * text.weights).sum()
        return total - total.detach()
