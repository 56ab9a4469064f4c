"""Generation, for any `Captioner`.

`beam_search.py` has the one loop behind greedy search, beam search and sampling, and `vlp.decoding` its settings.
`sampling.py` has what is done to each step's log-probabilities, and `constraints.py` the words that must or must not
appear. `diversity.py` picks different captions from many. `programs.py` is constrained decoding in which a small
program, not a search, chooses each token.
"""

from vlp.decoding import Decoding
from vlp.generation.beam_search import Hypothesis, Vocabulary, generate
from vlp.generation.constraints import Constraints

__all__ = ["Constraints", "Decoding", "Hypothesis", "Vocabulary", "generate"]
