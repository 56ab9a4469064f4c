"""Caption-guided saliency (Ramanishka et al. 2017): show the decoder one part at a time, and see what each word loses.

A word's loss is its cross-entropy, as the paper has it for a given sentence, and for the model's own too.
"""

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter

import torch
from torch import Tensor

from vlp.data.batch import map_tensors, pack
from vlp.data.media.tensors import VisualFeatures
from vlp.data.text.sequences import causal_sequence
from vlp.models.captioner import Captioner

SIDE = 32  # of a map
_SPREAD = 0.7  # of a part's glow, in its own widths
_TOKENS_AT_ONCE = 2048

Words = Sequence[Sequence[int]]  # a sentence, as the tokens of each word


def one_by_one(visual: VisualFeatures) -> VisualFeatures:
    """Each part of each image as an image of its own."""
    return map_tensors(lambda tensor: tensor.flatten(0, 1)[:, None], visual)


@torch.no_grad()
def word_losses(model: Captioner, start: int, probes: VisualFeatures, sentences: Sequence[Words]) -> list[Tensor]:
    """For each sentence, [words, probes]. A probe is read once for all the sentences."""
    row = [causal_sequence(start, list(chain.from_iterable(words))) for words in sentences]
    tokens, device = sum(len(sentence.tokens) for sentence in row), probes.features.device
    size, losses = max(1, _TOKENS_AT_ONCE // (tokens + probes.features.shape[1])), []
    for first in range(0, len(probes.features), size):
        chosen = map_tensors(itemgetter(slice(first, first + size)), probes)
        rows = len(chosen.features)
        text = map_tensors(lambda tensor: tensor.to(device), pack([row] * rows))
        losses.append(model(chosen, text)[: rows * tokens].view(rows, tokens))
    by_word = torch.cat(losses).cpu().split([len(word) for words in sentences for word in words], dim=1)
    return list(torch.stack([word.sum(dim=1) for word in by_word]).split([len(words) for words in sentences]))


def heat(weights: Tensor, boxes: Tensor) -> Tensor:
    """[..., parts] and their boxes [parts, 4] give [..., SIDE, SIDE]. A thing in two parts peaks between them."""
    middles, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).clamp(min=1 / SIDE)
    places = (torch.arange(SIDE) + 0.5) / SIDE
    across, down = (-(((places - middles[..., None]) / (_SPREAD * sizes[..., None])) ** 2) / 2).exp().unbind(1)
    return torch.einsum("...p,py,px->...yx", weights, down, across)
