"""Greedy search, beam search and sampling: one loop, for any `Captioner`."""

from vlp.generation.beam_search import Hypothesis, Vocabulary, search
from vlp.generation.constraints import Constraints
from vlp.generation.config import Decoding

__all__ = ["Constraints", "Decoding", "Hypothesis", "Vocabulary", "search"]
