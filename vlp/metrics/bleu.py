"""BLEU-1 to 4 (Papineni et al. 2002), kept as counts that add up over any set of sentences."""

import numpy as np

from vlp.metrics.ngrams import ORDERS, Comparison, Overlap, equal_pairs


def bleu_counts(comparison: Comparison) -> np.ndarray:
    """Return BLEU's counts, [candidates, 9].

    They are the matched n-grams of each order, all n-grams of each order, and the closest reference's length.
    """
    length = comparison.candidates.length
    matched = [_matched(overlap, len(length)) for overlap in comparison.overlaps.values()]
    written = [np.maximum(length - order + 1, 0) for order in ORDERS]
    return np.column_stack([*matched, *written, _closest_length(comparison)])


def bleu(counts: np.ndarray) -> np.ndarray:
    """Return BLEU-1 to 4, from 0 to 1: [..., 9] -> [..., 4]. A corpus's counts are the sum of its sentences'."""
    matched, written, reference_length = np.split(counts, [len(ORDERS), 2 * len(ORDERS)], axis=-1)
    precision = np.cumprod(_ratio(matched, written), axis=-1) ** (1 / np.array(ORDERS))
    length_ratio = _ratio(written[..., :1], reference_length)
    brevity_penalty = np.exp(np.minimum(1 - 1 / length_ratio, 0))
    return precision * brevity_penalty


def smoothed_bleu(counts: np.ndarray) -> np.ndarray:
    """Return BLEU for single sentences, most of which match no 4-gram.

    One is added to the counts of every order above 1 (Lin and Och 2004).
    """
    return bleu(counts + np.array([order > 1 for order in ORDERS] * 2 + [0]))


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Divide with the COCO benchmark's guards against zero, which show in the scores of single sentences."""
    return (part + 1e-15) / (whole + 1e-9)


def _matched(overlap: Overlap, sentences: int) -> np.ndarray:
    """Count each candidate's matched n-grams. One counts at most as often as some single reference has it."""
    allowed = np.zeros_like(overlap.candidates.count)
    np.maximum.at(allowed, overlap.in_candidate, overlap.references.count[overlap.in_reference])
    return np.bincount(overlap.candidates.sentence, np.minimum(overlap.candidates.count, allowed), sentences)


def _closest_length(comparison: Comparison) -> np.ndarray:
    """Return the reference length that is closest to each candidate's. Of two equally close, take the shorter."""
    candidate, reference = equal_pairs(comparison.candidates.image, comparison.references.image)
    length = comparison.references.length[reference]
    gap = np.abs(length - comparison.candidates.length[candidate])
    ranked = np.lexsort((length, gap, candidate))
    _, best = np.unique(candidate[ranked], return_index=True)
    return length[ranked[best]]
