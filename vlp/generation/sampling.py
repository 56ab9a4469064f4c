"""What is done to one step's log-probabilities, [..., vocabulary]. A token is ruled out by setting it to -inf."""

import math

import torch
from torch import Tensor

from vlp.decoding import Decoding

PADDING = -1
_BLOCK = 64


def forbid_repeats(log_probs: Tensor, tokens: Tensor, size: int) -> None:
    """Rule out the tokens that would end an n-gram which `tokens` [..., length] already hold."""
    length = tokens.shape[-1]
    if 0 < size <= length:
        ngrams = tokens.unfold(-1, size, 1)
        last = ngrams[..., -1]
        begun_again = (ngrams[..., :-1] == tokens[..., None, length - size + 1 :]).all(dim=-1) & (last != PADDING)
        log_probs.scatter_add_(-1, last.clamp(min=0), torch.where(begun_again, -math.inf, 0.0))


def top_k(log_probs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return what `topk` does. That is slow on a CPU, so the maxima of blocks first rule out most tokens."""
    blocks, device = log_probs.shape[-1] // _BLOCK, log_probs.device
    if not log_probs.is_cpu or blocks < 4 * count:
        return log_probs.topk(count)
    best_blocks = log_probs.unfold(-1, _BLOCK, _BLOCK).amax(dim=-1).topk(count, sorted=False).indices
    in_best_blocks = (best_blocks[..., None] * _BLOCK + torch.arange(_BLOCK, device=device)).flatten(-2)
    in_no_block = torch.arange(blocks * _BLOCK, log_probs.shape[-1], device=device)
    tokens = torch.cat([in_best_blocks, in_no_block.expand(*best_blocks.shape[:-1], -1)], dim=-1)
    best, places = log_probs.gather(-1, tokens).topk(count)
    return best, tokens.gather(-1, places)


def keep_one_drawn(log_probs: Tensor, uniform: Tensor, decoding: Decoding) -> None:
    """Rule out all tokens but one, drawn with temperature, top-k and top-p by the random `uniform` [..., 1]."""
    probs = (log_probs / decoding.temperature).softmax(dim=-1).nan_to_num_()
    tokens = None
    if decoding.top_k or decoding.top_p < 1:
        probs, tokens = probs.topk(min(decoding.top_k or probs.shape[-1], probs.shape[-1]))
        mass_before = probs.cumsum(dim=-1) - probs
        probs = probs * (mass_before < decoding.top_p * probs.sum(dim=-1, keepdim=True))
    cumulative = probs.cumsum(dim=-1)
    # The first token at which the sum reaches a number above 0 cannot be one of no probability.
    drawn = torch.searchsorted(cumulative, (1 - uniform) * cumulative[..., -1:])
    if tokens is not None:
        drawn = tokens.gather(-1, drawn)
    kept = log_probs.gather(-1, drawn)
    log_probs.fill_(-math.inf).scatter_(-1, drawn, kept)
