"""Recall at 1, 5 and 10, from texts to images and back."""

import numpy as np

RANKS = (1, 5, 10)
_ROWS_AT_ONCE = 512
_TIE = 1e-5  # Scores this close are tied: one caption's embedding varies by rounding with the batch that it is in.


def recalls(images: np.ndarray, texts: np.ndarray, owners: np.ndarray) -> dict[str, float]:
    """Return recalls × 100 from embeddings. `owners` has the index of each text's image.

    From an image to the texts, the rank is that of the best of the image's own texts.
    """
    numbers = np.arange(len(images))
    found = {
        "text to image": _wrong_items_ahead(texts, owners, images, numbers),
        "image to text": _wrong_items_ahead(images, numbers, texts, owners),
    }
    return {f"R@{rank} {way}": 100 * float((ahead < rank).mean()) for way, ahead in found.items() for rank in RANKS}


def _wrong_items_ahead(
    queries: np.ndarray, query_images: np.ndarray, items: np.ndarray, item_images: np.ndarray
) -> np.ndarray:
    """Count, for each query, the items of other images that rank ahead of the best item of its own image.

    A tie counts against the right item, or a model that gave everything the same embedding would be perfect.
    """
    counts = []
    for first in range(0, len(queries), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        scores = queries[rows] @ items.T
        is_right = query_images[rows, None] == item_images
        best_right = np.where(is_right, scores, -np.inf).max(axis=1, keepdims=True)
        is_behind = scores < best_right - _TIE  # A score that is not a number is never behind.
        counts.append((~is_behind & ~is_right).sum(axis=1))
    return np.concatenate(counts)
