"""Giving a pretrained BERT a lossless vocabulary, whose tokens start from the rows of the published ones."""

import logging
from collections.abc import Iterable
from dataclasses import astuple, replace
from itertools import accumulate, chain

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from vlp.data.text.lossless import derived_vocabulary
from vlp.data.text.tokenizer import Tokenizer
from vlp.models.convert.hub import PretrainedLanguageModel

log = logging.getLogger(__name__)

_ROW_FOR_EACH_TOKEN = ("language_model.token_embedding.weight", "lm_head.weight", "lm_head.bias")
_ROW_MULTIPLE = 64  # A GPU multiplies fastest at such sizes. The spare rows are never written.


def with_lossless_vocabulary(published: PretrainedLanguageModel, texts: Iterable[str]) -> PretrainedLanguageModel:
    """Return the model with a vocabulary that gives any text back as it was written, and that suits `texts`.

    A model whose vocabulary is not BERT's WordPiece is returned as it is.
    """
    if not published.tokenizer.is_bert_wordpiece:
        return published
    vocabulary, sources = derived_vocabulary(published.tokenizer.backend, texts)
    tokenizer = Tokenizer.from_lossless(vocabulary)
    specials = zip(astuple(tokenizer.specials), astuple(published.tokenizer.specials), strict=True)
    sources |= {ours: [theirs] for ours, theirs in specials}
    size = -(-len(tokenizer) // _ROW_MULTIPLE) * _ROW_MULTIPLE
    weights = {
        name: _reindexed(weight, sources, size) if name in _ROW_FOR_EACH_TOKEN else weight
        for name, weight in published.weights.items()
    }
    counts = f"{len(tokenizer):,} tokens, of which {len(sources):,}"
    log.info("The lossless vocabulary has %s start from pretrained weights", counts)
    return published._replace(spec=replace(published.spec, vocabulary_size=size), tokenizer=tokenizer, weights=weights)


def _reindexed(weight: Tensor, sources: dict[int, list[int]], size: int) -> Tensor:
    """Return `size` rows. Each is the mean of its `sources` in `weight`, or else random with the spread of `weight`."""
    rows = weight.reshape(len(weight), -1)
    offsets = torch.tensor([0, *accumulate(map(len, sources.values()))][:-1])
    means = embedding_bag(torch.tensor(list(chain.from_iterable(sources.values()))), rows, offsets, mode="mean")
    result = rows.mean(dim=0) + rows.std(dim=0) * torch.randn(size, rows.shape[1])
    result[list(sources)] = means
    return result.reshape(size, *weight.shape[1:])
