"""From the stack's output to words."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vlp.data.text.sequences import IGNORE_INDEX
from vlp.models.captioner import Policy
from vlp.models.config import ModelSpec
from vlp.models.linear import Linear, linear, weight_gradient
from vlp.kernels.packed import chosen_rows

_NEVER = -1e4  # This logit has no probability, and unlike -inf it gives 0 when padding multiplies its loss by 0.


class WordHead(nn.Module):
    """BERT's head, a transform and then the word embeddings again; or GIT's, a plain matrix of its own.

    It can be limited to the `words` that training holds. In a small model the rest take a third of the arithmetic.
    """

    words: Tensor | None

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        shape, git, limit = spec.stack, spec.git, spec.limited_words
        transform = (Linear(shape.width, shape.width), nn.GELU(), nn.LayerNorm(shape.width, shape.norm_eps))
        self.transform = nn.Identity() if git else nn.Sequential(*transform)
        self.weight = nn.Parameter(torch.zeros(shape.vocabulary, shape.width)) if git else None
        self.bias = nn.Parameter(torch.zeros(shape.vocabulary))
        self.register_buffer("words", torch.zeros(limit, dtype=torch.long) if limit else None)  # ascending

    def logits(self, hidden: Tensor, embeddings: Tensor) -> Tensor:
        logits = linear(self.transform(hidden), self._matrix(embeddings), self.bias, self.words)
        if self.words is None:
            return logits
        return logits.new_full((*logits.shape[:-1], len(self.bias)), -math.inf).index_copy_(-1, self.words, logits)

    def losses(
        self, hidden: Tensor, embeddings: Tensor, targets: Tensor, smoothing: float, policy: Policy | None = None
    ) -> Tensor:
        """The fp32 cross-entropy of each target; 0 where there is none, or none that the head can write."""
        if self.words is None:
            rows, counted = targets.clamp(min=0), targets != IGNORE_INDEX
        else:
            rows = torch.searchsorted(self.words, targets).clamp(max=len(self.words) - 1)
            counted = self.words[rows] == targets
        hidden, device = self.transform(hidden), hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        bias: Tensor = self.bias
        if policy:
            forbidden = torch.tensor(policy.forbidden, dtype=torch.long).to(bias.device, non_blocking=True)
            hidden, bias = hidden / policy.temperature, (bias / policy.temperature).index_fill(0, forbidden, _NEVER)
        with torch.autocast(device, enabled=False):
            weight, bias = (chosen_rows(one, self.words) for one in (self._matrix(embeddings), bias))
            inputs = (tensor.to(dtype) for tensor in (hidden, weight, bias))
            return _CrossEntropy.apply(*inputs, rows, smoothing) * counted

    def _matrix(self, embeddings: Tensor) -> Tensor:
        return embeddings if self.weight is None else self.weight


class _CrossEntropy(torch.autograd.Function):
    """The last linear layer and the loss in one, with a single [targets, vocabulary] tensor in place of four.

    A few rows at a time, while they are in the processor's cache, the logits are overwritten with their gradient.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        words = ctx.words = len(weight)
        if not hidden.is_cpu:  # tensor cores want aligned sizes, and BERT's 30,522 is not one
            weight, bias = pad(weight, (0, 0, 0, -words % 64)), pad(bias, (0, -words % 64))
        logits = linear(hidden, weight, bias)
        logits[:, words:] = 0
        rows = max(1, (2**19 if hidden.is_cpu else 2**27) // words)
        chunks = zip(logits[:, :words].split(rows), targets[:, None].split(rows), strict=True)
        losses = torch.cat([_swap_for_gradient(chunk, wanted, smoothing) for chunk, wanted in chunks])
        ctx.save_for_backward(hidden, weight, logits)
        return losses

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, gradient = ctx.saved_tensors
        scale = scale[:, None]
        # The bias is the weight of an input that is always 1, so one product gives both gradients.
        scaled = pad(hidden, (0, 16), value=1).mul(scale).to(hidden.dtype)
        both = weight_gradient(gradient, scaled)[: ctx.words]
        for_hidden = linear(gradient, weight.T).mul(scale).to(hidden.dtype)
        return for_hidden, both[:, :-16], both[:, -1], None, None


def _swap_for_gradient(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    log_probs = logits.log_softmax(dim=1, dtype=torch.float32)
    losses = -log_probs.gather(1, targets)[:, 0]
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_probs.mean(dim=1)
    gradient = log_probs.exp_().scatter_add_(1, targets, losses.new_full(targets.shape, smoothing - 1))
    torch.sub(gradient, smoothing / logits.shape[1], out=logits)
    return losses
