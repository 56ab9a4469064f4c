"""CIDEr-D (Vedantam et al. 2015), as a score and as the reward of self-critical training (Rennie et al. 2017)."""

from collections.abc import Iterable, Sequence

import numpy as np

from vlp.metrics.ngrams import ORDERS, Comparison, Ngrams, Sentences
from vlp.metrics.ptb import tokenize

SIGMA = 6.0  # This is the width, in words, of the Gaussian penalty on a difference in length.
END = "<END>"  # Tokens are lower case, so no caption can spell this.


class Cider:
    """CIDEr-D with the document frequencies of `corpus`, in which an image's references are one document."""

    def __init__(self, corpus: Sentences, documents: np.ndarray | None = None) -> None:
        """Count the document frequencies.

        `corpus` may be several corpora that share no n-gram and have one sentence an image. Then `documents` gives, for
        each image, the size of the corpus that it is in.
        """
        self._images, self._documents = len(corpus.per_image), documents
        self._frequencies = {order: corpus.images_with(order) for order in ORDERS}

    def __call__(self, comparison: Comparison) -> np.ndarray:
        """Return each candidate's score, from 0 to 10."""
        similarity = np.mean([self._similarity(comparison, order) for order in ORDERS], axis=0)
        return 10 * similarity / comparison.references.per_image[comparison.candidates.image]

    def _similarity(self, comparison: Comparison, order: int) -> np.ndarray:
        """Return each candidate's clipped and length-penalised cosine with its references, summed over them."""
        overlap = comparison.overlaps[order]
        in_candidate, candidate_norm = self._weights(overlap.candidates, order, overlap.in_candidate)
        in_reference, reference_norm = self._weights(overlap.references, order, overlap.in_reference)
        cosine_terms = np.minimum(in_candidate, in_reference) * in_reference / (candidate_norm * reference_norm)

        candidate = overlap.candidates.sentence[overlap.in_candidate]
        reference = overlap.references.sentence[overlap.in_reference]
        gap = comparison.candidates.length[candidate] - comparison.references.length[reference]
        length_penalty = np.exp(-(gap**2) / (2 * SIGMA**2))
        return np.bincount(candidate, cosine_terms * length_penalty, len(comparison.candidates))

    def _weights(self, ngrams: Ngrams, order: int, shared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the TF-IDF weights of the `shared` entries, and the norms of the sentences that they are in."""
        documents = self._images if self._documents is None else self._documents[ngrams.sentence]
        weight = ngrams.count * np.log(documents / self._frequency(ngrams.key, order))
        norm = np.sqrt(np.bincount(ngrams.sentence, weight**2))
        return weight[shared], np.where(norm > 0, norm, 1)[ngrams.sentence[shared]]

    def _frequency(self, key: np.ndarray, order: int) -> np.ndarray:
        """Return each n-gram's document frequency. One that the corpus lacks counts as seen once."""
        known, images = self._frequencies[order]
        if not len(known):
            return np.ones(len(key))
        place = np.searchsorted(known, key).clip(max=len(known) - 1)
        return np.where(known[place] == key, images[place], 1)


class CiderReward:
    """CIDEr-D of raw captions, with the training set's document frequencies.

    The end of a caption counts as a word. Without that, captions learn to stop at "with a".
    """

    def __init__(self, training_references: Iterable[Sequence[str]]) -> None:
        self._cider = Cider(Sentences(map(_all_ended, training_references)))

    def __call__(
        self,
        candidates: Sequence[Sequence[str]],
        ended: Sequence[Sequence[bool]],
        references: Sequence[Sequence[str]],
    ) -> np.ndarray:
        """Return rewards from 0 to 10, [images, samples]. `ended` is false for a sample cut off at the length limit."""
        samples = [
            [_words(caption, end) for caption, end in zip(captions, ends, strict=True)]
            for captions, ends in zip(candidates, ended, strict=True)
        ]
        return self._cider(Comparison(samples, map(_all_ended, references))).reshape(len(samples), -1)


def _words(caption: str, ended: bool) -> str:
    return f"{tokenize(caption)} {END}" if ended else tokenize(caption)


def _all_ended(captions: Sequence[str]) -> list[str]:
    return [_words(caption, ended=True) for caption in captions]
