"""ROUGE-L (Lin 2004) as the COCO benchmark has it: the best precision and the best recall over the references."""

from collections.abc import Sequence

BETA = 1.2  # Recall weighs this much more than precision.


def rouge_l(candidate: str, references: Sequence[str]) -> float:
    """Return ROUGE-L of a tokenised sentence, from 0 to 1."""
    # A no-break space splits nothing: unlike BLEU and CIDEr, ROUGE-L takes "1 1/2" as one word.
    words = candidate.split(" ")
    places = _places(words)
    precision = recall = 0.0
    for reference in references:
        reference_words = reference.split(" ")
        common = _longest_common_subsequence(places, len(words), reference_words)
        precision = max(precision, common / len(words))
        recall = max(recall, common / len(reference_words))
    return (1 + BETA**2) * precision * recall / (recall + BETA**2 * precision) if precision else 0.0


def _places(words: Sequence[str]) -> dict[str, int]:
    """Return each word's positions, as the bits of a number."""
    places: dict[str, int] = {}
    for position, word in enumerate(words):
        places[word] = places.get(word, 0) | 1 << position
    return places


def _longest_common_subsequence(places: dict[str, int], length: int, other: Sequence[str]) -> int:
    """Return the length of the longest common subsequence, by a bit-parallel algorithm.

    A row of the usual table is one number here, with a zero bit wherever the row steps up.
    """
    row = all_ones = (1 << length) - 1
    for word in other:
        if word in places:
            matches = row & places[word]
            row = (row + matches) | (row - matches)
    return length - (row & all_ones).bit_count()
