"""Whether phrases get the right boxes: grounding accuracy, and F1_all and F1_loc (Zhou et al. 2019)."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from vlp.data.text.plurals import singular

LEAST_IOU = 0.5

# This says, by noun, whether each phrase's box was right. None stands for a noun that the other side lacks.
Hits = dict[str, list[bool | None]]


class Named(NamedTuple):
    """A box, and the noun of the phrase that it belongs to."""

    noun: str
    box: Sequence[float]


class Reference(NamedTuple):
    """A reference caption, and those of its nouns that have boxes."""

    words: Sequence[str]
    boxed: Sequence[Named]


def iou(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the intersection over union of two boxes, each given as left, top, right and bottom."""
    width = max(0, min(first[2], second[2]) - max(first[0], second[0]))
    height = max(0, min(first[3], second[3]) - max(first[1], second[1]))
    intersection = width * height
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return intersection / (areas - intersection) if intersection else 0.0


def f1(precision: float, recall: float) -> float:
    """Return the harmonic mean of precision and recall, on their scale."""
    return float(2 * precision * recall / (precision + recall)) if precision else 0.0


def noun_of(words: Sequence[str]) -> str:
    """Return a phrase's class, which is its last word in the singular. The paper takes a parser's lemma instead."""
    return singular(words[-1].lower())


def grounding_accuracy(pairs: Iterable[tuple[Named, Sequence[float]]]) -> dict[str, float]:
    """Return the accuracy × 100 of the boxes found for given phrases: over all phrases, and as a mean over classes."""
    hits = defaultdict(list)
    for truth, box in pairs:
        hits[truth.noun].append(iou(truth.box, box) >= LEAST_IOU)
    return {"accuracy": 100 * _by_phrase(hits), "accuracy_by_class": 100 * _by_class(hits, len(hits))}


def grounding_f1(images: Iterable[tuple[Sequence[Named], Sequence[Reference]]]) -> dict[str, float]:
    """Return F1 scores × 100 of generated captions. `images` has each image's generated phrases and its references.

    F1_all needs the right noun with the right box, and F1_loc asks only about the boxes of nouns that are right.
    """
    generated, annotated = _hits(images)
    generated = {noun: hits for noun, hits in generated.items() if noun in annotated}
    classes = len(annotated)
    scores = {}
    for name, wrong_nouns_count in (("F1_all", True), ("F1_loc", False)):
        precision, recall = _counted(generated, wrong_nouns_count), _counted(annotated, wrong_nouns_count)
        scores[name] = 100 * f1(_by_class(precision, classes), _by_class(recall, classes))
        scores[f"{name}_by_phrase"] = 100 * f1(_by_phrase(precision), _by_phrase(recall))
    return scores


def _hits(images: Iterable[tuple[Sequence[Named], Sequence[Reference]]]) -> tuple[Hits, Hits]:
    """Return the hits of the generated phrases, for precision, and those of the annotated phrases, for recall."""
    generated: Hits = defaultdict(list)
    annotated: Hits = defaultdict(list)
    for phrases, references in images:
        truths = [truth for reference in references for truth in reference.boxed]
        if not truths:
            continue
        mentioned = {noun_of([word]) for reference in references for word in reference.words}
        for phrase in phrases:
            hit = _hit(phrase, truths)
            if hit is not None or phrase.noun not in mentioned:  # A true noun that nobody drew a box for is no mistake.
                generated[phrase.noun].append(hit)
        first_of_each_noun = {phrase.noun: phrase for phrase in reversed(phrases)}
        for truth in truths:
            annotated[truth.noun].append(_hit(truth, first_of_each_noun.values()))
    return generated, annotated


def _hit(phrase: Named, others: Iterable[Named]) -> bool | None:
    """Return whether one of `others` has the phrase's noun and box, or None if none of them has its noun."""
    same_noun = (other for other in others if other.noun == phrase.noun)
    return max((iou(phrase.box, other.box) >= LEAST_IOU for other in same_noun), default=None)


def _counted(by_noun: Hits, wrong_nouns_count: bool) -> dict[str, list[bool]]:
    """Return the hits, with each noun that the other side lacks either counted as a miss or left out."""
    return {noun: [bool(hit) for hit in hits if wrong_nouns_count or hit is not None] for noun, hits in by_noun.items()}


def _by_class(by_noun: Mapping[str, Sequence[bool]], classes: int) -> float:
    return sum(fmean(hits) for hits in by_noun.values() if hits) / max(1, classes)


def _by_phrase(by_noun: Mapping[str, Sequence[bool]]) -> float:
    return sum(map(sum, by_noun.values())) / max(1, sum(map(len, by_noun.values())))
