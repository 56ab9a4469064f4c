"""Measuring the training texts, so that a model may write all that it was taught."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from vlp.data.sample import Sample
from vlp.data.text.tokenizer import Tokenizer

TextsOf = Callable[[Any], Iterable[str]]  # This gives the strings in one of a sample's captions, questions or events.

_GENERATED_MEASURED = 300  # Samples that are generated when they are read are slow to read, and all alike.
_GENERATED_MARGIN = 8  # These tokens allow for the generated samples that were not measured.


def all_texts(samples: Iterable[Sample], texts_of: TextsOf) -> Iterator[str]:
    """Yield every string in the samples' captions, questions or events."""
    return (text for sample in samples for record in sample.texts for text in texts_of(record))


def longest_text(samples: Sequence[Sample], texts_of: TextsOf, tokenizer: Tokenizer) -> int:
    """Return the number of tokens in the longest text. For generated samples, it is an estimate."""
    if not isinstance(samples, list):
        return longest_text(list(islice(samples, _GENERATED_MEASURED)), texts_of, tokenizer) + _GENERATED_MARGIN
    longest = 0
    for text in all_texts(samples, texts_of):
        if len(text.encode(errors="replace")) >= longest:  # A text with fewer bytes cannot have more tokens.
            longest = max(longest, len(tokenizer.caption(text)))
    return longest
