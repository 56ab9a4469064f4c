"""Which words may come next. Each rule sets the log-probabilities [..., vocabulary] of the others to -inf, in place."""

import math

import torch
from torch import Tensor

from vlp.generation.config import Decoding

_BLOCK = 64


def forbid_repeats(log_probs: Tensor, tokens: Tensor, size: int) -> None:
    """Forbid the words that would end an n-gram which `tokens` [..., length] already hold."""
    length = tokens.shape[-1]
    if 0 < size <= length:
        ngrams = tokens.unfold(-1, size, 1)
        begun_again = (ngrams[..., :-1] == tokens[..., None, length - size + 1 :]).all(dim=-1)
        log_probs.scatter_add_(-1, ngrams[..., -1], torch.where(begun_again, -math.inf, 0.0))


def likeliest(log_probs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, which on a CPU reads one value at a time. Maxima of blocks are vectorised, and rule out nearly all."""
    blocks, device = log_probs.shape[-1] // _BLOCK, log_probs.device
    if not log_probs.is_cpu or blocks < 4 * count:
        return log_probs.topk(count)
    chosen = log_probs.unfold(-1, _BLOCK, _BLOCK).amax(dim=-1).topk(count, sorted=False).indices
    rest = torch.arange(blocks * _BLOCK, log_probs.shape[-1], device=device).expand(*chosen.shape[:-1], -1)
    words = torch.cat([(chosen[..., None] * _BLOCK + torch.arange(_BLOCK, device=device)).flatten(-2), rest], dim=-1)
    best, places = log_probs.gather(-1, words).topk(count)
    return best, words.gather(-1, places)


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
