"""Greedy search, beam search and sampling: one loop, for any `Captioner`."""

from vlp.search.beams import Hypothesis, Vocabulary, search
from vlp.search.constraints import Constraints
from vlp.search.decoding import Decoding

__all__ = ["Constraints", "Decoding", "Hypothesis", "Vocabulary", "search"]
