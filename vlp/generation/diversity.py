"""Choosing a few captions that differ from each other, out of many."""

import math
from itertools import pairwise

from vlp.generation.beam_search import Hypothesis
from vlp.metrics.unspaced import split_characters

NOVELTY = 1.5  # A caption whose bigrams are all new gains this much, in log-probability per token.


def most_different(found: dict[str, Hypothesis], count: int) -> list[str]:
    """Return the first caption of `found`, and then others up to `count`, by maximal marginal relevance.

    That prefers likely captions which share few bigrams with those already chosen.
    """
    bigrams = {text: set(pairwise(["", *split_characters(text)])) for text in found}
    chosen = list(found)[:1]

    def marginal_relevance(text: str) -> float:
        new_bigrams = bigrams[text].difference(*(bigrams[other] for other in chosen))
        return math.log(found[text].confidence) + NOVELTY * len(new_bigrams) / max(1, len(bigrams[text]))

    while len(chosen) < min(count, len(found)):
        remaining = [text for text in found if text not in chosen]
        chosen.append(max(remaining, key=marginal_relevance))
    return chosen
