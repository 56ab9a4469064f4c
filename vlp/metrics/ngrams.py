"""The n-grams of many sentences at once, as arrays, and which of them candidates share with their references."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b

import numpy as np

ORDERS = (1, 2, 3, 4)

# An n-gram is a 64-bit hash, so it needs no vocabulary and is the same in every corpus and process.
# The chance of any collision among the few million n-grams of COCO's training set is about one in a million.
_WORD_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Ngrams:
    """The n-grams of one order, as parallel arrays with an entry for each distinct n-gram of each sentence."""

    key: np.ndarray
    sentence: np.ndarray
    count: np.ndarray


class Sentences:
    """Tokenised sentences, given image by image."""

    def __init__(self, by_image: Iterable[Sequence[str]]) -> None:
        words, lengths, sizes = array("Q"), [], []
        for sentences in by_image:
            sizes.append(len(sentences))
            for sentence in sentences:
                tokens = sentence.split()
                words.extend(map(_hash, tokens))
                lengths.append(len(tokens))
        self.per_image = np.array(sizes, dtype=np.int64)  # [images]
        self.length = np.array(lengths, dtype=np.int64)  # [sentences]
        self.image = _owners(self.per_image)  # [sentences]
        self._word = np.frombuffer(words, dtype=np.uint64)  # [words]
        self._sentence = _owners(self.length)  # [words]

    def __len__(self) -> int:
        return len(self.length)

    def ngrams(self, order: int) -> Ngrams:
        """Count the n-grams of one order in each sentence."""
        key, sentence = self._occurrences(order)
        by_value, is_new = _sorted_runs(_tagged(key, sentence))
        chosen = by_value[is_new]
        return Ngrams(key[chosen], sentence[chosen], count=np.bincount(np.cumsum(is_new) - 1))

    def images_with(self, order: int) -> tuple[np.ndarray, np.ndarray]:
        """Return every n-gram's key, sorted, and how many images have that n-gram in some sentence."""
        key, sentence = self._occurrences(order)
        by_value, is_new = _sorted_runs(_tagged(key, self.image[sentence]))
        key = key[by_value[is_new]]
        return np.unique(key, return_counts=True)

    def _occurrences(self, order: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the key and the sentence of every occurrence of an n-gram."""
        starts = max(len(self._word) - order + 1, 0)
        key = self._word[:starts]
        for offset in range(1, order):
            key = key * _WORD_MIXER + self._word[offset : offset + starts]
        within_a_sentence = self._sentence[:starts] == self._sentence[order - 1 :]
        return key[within_a_sentence], self._sentence[:starts][within_a_sentence]


@dataclass(frozen=True)
class Overlap:
    """The n-grams of one order, and the pairs of entries that a candidate shares with one of its references."""

    candidates: Ngrams
    references: Ngrams
    in_candidate: np.ndarray  # [pairs], indices into `candidates`
    in_reference: np.ndarray  # [pairs], indices into `references`


class Comparison:
    """Tokenised candidates beside the references of their images: all that BLEU and CIDEr look at."""

    def __init__(self, candidates: Iterable[Sequence[str]], references: Iterable[Sequence[str]]) -> None:
        self.candidates = Sentences(candidates)
        self.references = Sentences(references)
        if len(self.candidates.per_image) != len(self.references.per_image) or not self.references.per_image.all():
            raise ValueError("every image needs its candidates and at least one reference")
        self.overlaps = {order: self._overlap(order) for order in ORDERS}

    def _overlap(self, order: int) -> Overlap:
        candidates, references = self.candidates.ngrams(order), self.references.ngrams(order)
        pairs = equal_pairs(
            _tagged(candidates.key, self.candidates.image[candidates.sentence]),
            _tagged(references.key, self.references.image[references.sentence]),
        )
        return Overlap(candidates, references, *pairs)


def equal_pairs(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return every (i, j) with left[i] == right[j], as two arrays."""
    by_value = np.argsort(right)
    ordered = right[by_value]
    first = np.searchsorted(ordered, left)
    matches = np.searchsorted(ordered, left, side="right") - first
    i = _owners(matches)
    nth_match = np.arange(len(i)) - (np.cumsum(matches) - matches)[i]
    return i, by_value[first[i] + nth_match]


@lru_cache(maxsize=1 << 17)
def _hash(word: str) -> int:
    return int.from_bytes(blake2b(word.encode(errors="surrogatepass"), digest_size=8).digest())


def _owners(sizes: np.ndarray) -> np.ndarray:
    """Return the group of each member, given the groups' sizes: [2, 0, 1] -> [0, 0, 2]."""
    return np.repeat(np.arange(len(sizes), dtype=np.uint32), sizes)


def _tagged(key: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """Return keys that are equal only within one sentence or image. They sort as `key` does, which speeds look-ups."""
    return key + owner


def _sorted_runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the order that sorts `values`, and where in that order a new value begins.

    `np.unique` would do this with a stable sort, which is slower.
    """
    by_value = np.argsort(values)
    ordered = values[by_value]
    is_new = np.ones(len(values), dtype=bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    return by_value, is_new
