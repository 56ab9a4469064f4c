"""Show, Attend and Tell (Xu et al. 2015), with stochastic attention."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from vlp.data.batch import PackedText
from vlp.models.classic import temporal_attention
from vlp.models.classic.encoders import EncoderOutput
from vlp.models.linear import Linear

REWARD_WEIGHT, ENTROPY_WEIGHT = 0.1, 0.01


class Decoder(temporal_attention.Decoder):
    """Attends to one visual token at each step, which in inference is the likeliest.

    Training samples that token, or half the time takes the expectation instead. REINFORCE rewards a choice with the
    log-likelihood of its step's target, not the caption's. The baseline is predicted from the LSTM's state, since the
    paper's moving average would depend on the number of ranks.
    """

    def build(self) -> None:
        super().build()
        self.baseline = Linear(self.width, 1)

    def context(self, scores: Tensor, visual_tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.training:
            return visual_tokens.take_along_dim(scores.argmax(dim=2, keepdim=True), dim=1), None
        probs = scores.float().softmax(dim=2)
        log_probs = probs.clamp(min=1e-20).log()
        drawn = (probs / torch.empty_like(probs).exponential_()).argmax(dim=2)  # This is the Gumbel-max trick.
        chosen = one_hot(drawn, probs.shape[2])
        is_sampled = torch.rand_like(probs[..., :1]) < 0.5
        choice_log_prob = (log_probs * chosen * is_sampled).sum(dim=2)
        entropy = -(probs * log_probs).sum(dim=2)
        expected_loss = self.baseline(hidden.detach())[..., 0]
        weights = torch.where(is_sampled, chosen, probs).to(visual_tokens.dtype)
        return weights @ visual_tokens, torch.stack([choice_log_prob, entropy, expected_loss], dim=2)

    def penalty(self, auxiliary: Tensor, losses: Tensor, encoded: EncoderOutput, text: PackedText) -> Tensor:
        """Return a term whose value is 0, and whose gradient is that of REINFORCE, its baseline and the entropy."""
        choice_log_prob, entropy, expected_loss = auxiliary.index_select(0, text.target_indices).unbind(1)
        excess_loss = losses.detach() - expected_loss
        reinforce = excess_loss.detach() * choice_log_prob + excess_loss.square() / 2
        total = ((REWARD_WEIGHT * reinforce - ENTROPY_WEIGHT * entropy) * text.weights).sum()
        return total - total.detach()
