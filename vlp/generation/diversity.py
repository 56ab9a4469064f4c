"""Several different sentences out of many."""

import math
from collections.abc import Sequence
from itertools import pairwise

from vlp.generation.beam_search import Hypothesis
from vlp.metrics.unspaced import split_characters

NOVELTY = 1.5  # what a wholly new sentence is worth, in log-probability a token


def most_different(found: dict[str, Hypothesis], count: int) -> list[str]:
    """The first, then by maximal marginal relevance: likely ones that share few word pairs with those before."""
    pairs = {text: set(pairwise(["", *split_characters(text)])) for text in found}

    def merit(text: str, before: Sequence[str]) -> float:
        said = set().union(*(pairs[other] for other in before))
        return math.log(found[text].confidence) + NOVELTY * len(pairs[text] - said) / max(1, len(pairs[text]))

    chosen = list(found)[:1]
    while len(chosen) < min(count, len(found)):
        chosen.append(max((text for text in found if text not in chosen), key=lambda text: merit(text, chosen)))
    return chosen
