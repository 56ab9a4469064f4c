"""Which words may come next. Each rule sets the log-probabilities [..., vocabulary] of the others to -inf, in place."""

import math

import torch
from torch import Tensor

from vlp.search.decoding import Decoding


def forbid_repeats(log_probs: Tensor, tokens: Tensor, size: int) -> None:
    """Forbid the words that would end an n-gram which `tokens` [..., length] already hold."""
    length = tokens.shape[-1]
    if 0 < size <= length:
        ngrams = tokens.unfold(-1, size, 1)
        begun_again = (ngrams[..., :-1] == tokens[..., None, length - size + 1 :]).all(dim=-1)
        log_probs.scatter_add_(-1, ngrams[..., -1], torch.where(begun_again, -math.inf, 0.0))


def draw(log_probs: Tensor, uniform: Tensor, decoding: Decoding) -> None:
    """Leave one word, chosen by the random numbers `uniform` [..., 1] from the cumulative distribution."""
    probs, words = (log_probs / decoding.temperature).softmax(dim=-1).nan_to_num_(), None
    if decoding.top_k or decoding.top_p < 1:
        probs, words = probs.topk(min(decoding.top_k or probs.shape[-1], probs.shape[-1]))
        likelier = probs.cumsum(dim=-1) - probs
        probs = probs * (likelier < decoding.top_p * probs.sum(dim=-1, keepdim=True))
    cumulative = probs.cumsum(dim=-1)
    # The first word at which the sum reaches a number above 0 cannot be one of no probability.
    chosen = torch.searchsorted(cumulative, (1 - uniform) * cumulative[..., -1:])
    if words is not None:
        chosen = words.gather(-1, chosen)
    kept = log_probs.gather(-1, chosen)
    log_probs.fill_(-math.inf).scatter_(-1, chosen, kept)
