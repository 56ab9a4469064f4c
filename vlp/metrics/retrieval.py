"""Recall at 1, 5 and 10, from texts to images and back."""

import numpy as np

RANKS = (1, 5, 10)
_ROWS_AT_ONCE = 512
_TIE = 1e-5  # the same caption of two images differs by rounding, with the batch that it was in


def recalls(images: np.ndarray, texts: np.ndarray, owners: np.ndarray) -> dict[str, float]:
    """× 100, for embeddings, where `owners` has each text's image. An image is found by the best of its own texts."""
    numbers = np.arange(len(images))
    found = {
        "text to image": _wrong_ones_ahead(texts, owners, images, numbers),
        "image to text": _wrong_ones_ahead(images, numbers, texts, owners),
    }
    return {f"R@{rank} {way}": 100 * float((ahead < rank).mean()) for way, ahead in found.items() for rank in RANKS}


def _wrong_ones_ahead(queries: np.ndarray, asked: np.ndarray, items: np.ndarray, given: np.ndarray) -> np.ndarray:
    """A tie counts against the right item, or a model that says the same of everything would be perfect."""
    counts = []
    for first in range(0, len(queries), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        scores, right = queries[rows] @ items.T, asked[rows, None] == given
        best = np.where(right, scores, -np.inf).max(axis=1, keepdims=True)
        counts.append((~(scores < best - _TIE) & ~right).sum(axis=1))
    return np.concatenate(counts)
