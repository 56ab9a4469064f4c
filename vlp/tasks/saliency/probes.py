"""Measuring each word's loss when the model is shown only a probe, and drawing such measurements as a heat map.

A probe is a small part of the input, such as one visual token or one frame. A word's loss is its cross-entropy, which
the paper uses for a given sentence. Here it is used for the model's own caption too.
"""

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter

import torch
from torch import Tensor

from vlp.data.batch import map_tensors, pack, to_device
from vlp.data.media.tensors import VisualFeatures
from vlp.data.text.sequences import causal_sequence
from vlp.models.captioner import Captioner

MAP_SIZE = 32  # A heat map has this many rows and columns.
_SPREAD = 0.7  # A box is drawn as a Gaussian whose standard deviation is this share of its side.
_TOKENS_AT_ONCE = 2048

Words = Sequence[Sequence[int]]  # This is a sentence, as the tokens of each word.


def single_token_probes(visual: VisualFeatures) -> VisualFeatures:
    """Return a batch in which each visual token is an image by itself: [images × tokens, 1, width]."""
    return map_tensors(lambda tensor: tensor.flatten(0, 1)[:, None], visual)


@torch.no_grad()
def word_losses(model: Captioner, start: int, probes: VisualFeatures, sentences: Sequence[Words]) -> list[Tensor]:
    """Return each sentence's losses: [words, probes]. Each probe is read once, as the prefix of all the sentences."""
    sequences = [causal_sequence(start, list(chain.from_iterable(words))) for words in sentences]
    text_tokens = sum(len(sequence.tokens) for sequence in sequences)
    probe_count, visual_tokens = probes.features.shape[:2]
    batch_size = max(1, _TOKENS_AT_ONCE // (text_tokens + visual_tokens))
    losses = []
    for first in range(0, probe_count, batch_size):
        batch = map_tensors(itemgetter(slice(first, first + batch_size)), probes)
        rows = len(batch.features)
        text = to_device(pack([sequences] * rows), probes.features.device)
        losses.append(model(batch, text)[: rows * text_tokens].view(rows, text_tokens))
    by_token = torch.cat(losses).cpu()  # [probes, text tokens]
    word_lengths = [len(word) for words in sentences for word in words]
    by_word = torch.stack([word.sum(dim=1) for word in by_token.split(word_lengths, dim=1)])
    return list(by_word.split([len(words) for words in sentences]))


def heat_map(weights: Tensor, boxes: Tensor) -> Tensor:
    """Turn the weights [..., boxes] of `boxes` [boxes, 4] into maps [..., MAP_SIZE, MAP_SIZE].

    Each box adds a Gaussian, so an object that lies across two patches peaks between them.
    """
    middles = (boxes[:, :2] + boxes[:, 2:]) / 2
    sizes = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1 / MAP_SIZE)
    coordinates = (torch.arange(MAP_SIZE) + 0.5) / MAP_SIZE
    distances = (coordinates - middles[..., None]) / (_SPREAD * sizes[..., None])  # [boxes, x and y, MAP_SIZE]
    along_x, along_y = (-(distances**2) / 2).exp().unbind(1)
    return torch.einsum("...b,by,bx->...yx", weights, along_y, along_x)
