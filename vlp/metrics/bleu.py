"""BLEU-1 to 4 (Papineni et al. 2002), kept as counts that add up over any set of sentences."""

import numpy as np

from vlp.metrics.ngrams import ORDERS, Comparison, Overlap, equal_pairs


def bleu_counts(comparison: Comparison) -> np.ndarray:
    """[candidates, 9]: matched n-grams of each order, all n-grams of each order, and the closest reference's length."""
    length = comparison.candidates.length
    matched = [_matched(overlap, len(length)) for overlap in comparison.overlaps.values()]
    written = [np.maximum(length - order + 1, 0) for order in ORDERS]
    return np.column_stack([*matched, *written, _closest_length(comparison)])


def bleu(counts: np.ndarray) -> np.ndarray:
    """[..., 9] -> [..., 4], from 0 to 1. Give one row for a sentence, or the sum of the rows for a corpus."""
    matched, written, reference_length = np.split(counts, [len(ORDERS), 2 * len(ORDERS)], axis=-1)
    precision = np.cumprod(_ratio(matched, written), axis=-1) ** (1 / np.array(ORDERS))
    length_ratio = _ratio(written[..., :1], reference_length)
    return precision * np.exp(np.minimum(1 - 1 / length_ratio, 0))


def smoothed_bleu(counts: np.ndarray) -> np.ndarray:
    """For single sentences, most of which match no 4-gram: one is added to the counts above unigrams (Lin and Och)."""
    return bleu(counts + np.array([order > 1 for order in ORDERS] * 2 + [0]))


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return (part + 1e-15) / (whole + 1e-9)  # the COCO benchmark's guards against zero, which show in sentence scores


def _matched(overlap: Overlap, sentences: int) -> np.ndarray:
    """An n-gram counts at most as often as some one reference has it."""
    allowed = np.zeros_like(overlap.candidates.count)
    np.maximum.at(allowed, overlap.in_candidate, overlap.references.count[overlap.in_reference])
    return np.bincount(overlap.candidates.sentence, np.minimum(overlap.candidates.count, allowed), sentences)


def _closest_length(comparison: Comparison) -> np.ndarray:
    """Of two references that are equally close in length, the shorter."""
    candidate, reference = equal_pairs(comparison.candidates.image, comparison.references.image)
    length = comparison.references.length[reference]
    gap = np.abs(length - comparison.candidates.length[candidate])
    ranked = np.lexsort((length, gap, candidate))
    _, best = np.unique(candidate[ranked], return_index=True)
    return length[ranked[best]]
