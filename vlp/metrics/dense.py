"""Dense video description: the ActivityNet challenge's scores, SODA_c (Fujita et al. 2020), and paragraphs."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from vlp.data.records import Event
from vlp.errors import UserError
from vlp.metrics.captions import NAMES, Pair, score_apart, score_captions
from vlp.metrics.diversity import repetition
from vlp.metrics.grounding import f1
from vlp.metrics.ptb import tokenize
from vlp.metrics.rouge import rouge_l

THRESHOLDS = (0.3, 0.5, 0.7, 0.9)
_NONSENSE = "qzxjvkwq"  # This is the reference of an event that matches none.

Events = Sequence[Event]
# This scores tokenised pairs, and gives their score as a corpus and each pair's score.
Meteor = Callable[[Sequence[Pair]], tuple[float, list[float]]]


class DenseScores(NamedTuple):
    overall: dict[str, float]
    per_video: dict[str, float]  # This is each video's SODA_c on ROUGE-L.


class _Annotation(NamedTuple):
    """One annotator's events, beside the predicted ones."""

    sentences: list[str]
    tious: np.ndarray  # [predicted events, annotated events]


class _Video(NamedTuple):
    """A video's predicted and annotated sentences, tokenised and in the order of time."""

    predicted: list[str]
    annotations: list[_Annotation]

    def references(self, event: int, overlaps_enough: Callable[[np.ndarray], np.ndarray]) -> list[str]:
        """Return every annotator's sentences whose tIoU with a predicted event is enough."""
        return [
            annotation.sentences[index]
            for annotation in self.annotations
            for index in np.flatnonzero(overlaps_enough(annotation.tious[event]))
        ]


def score_dense(
    results: Mapping[str, Events], references: Mapping[str, Sequence[Events]], meteor: Meteor | None = None
) -> DenseScores:
    """Return scores × 100, each a mean over the videos that have references. A video with no results scores 0."""
    by_name = {name: _video(results.get(name, ()), annotators) for name, annotators in _annotated(references).items()}
    if not by_name:
        raise UserError("the references hold no events")
    videos = list(by_name.values())
    per_video = {name: _soda(video, _rouge) for name, video in by_name.items()}
    by_threshold = {threshold: _scores_at(threshold, videos, meteor) for threshold in THRESHOLDS}

    scores = {}
    if meteor:
        scores["SODA_c"] = fmean(_soda(video, lambda pairs: meteor(pairs)[1]) for video in videos)
    scores["SODA_c_ROUGE-L"] = fmean(per_video.values())
    for metric in by_threshold[0.5]:
        scores[metric] = fmean(by_threshold[threshold][metric] for threshold in THRESHOLDS)
    scores["F1"] = f1(scores["precision"], scores["recall"])
    scores["same_sentence"] = _same_sentences(videos)
    for threshold in THRESHOLDS:
        scores |= {f"{metric}@{threshold}": score for metric, score in by_threshold[threshold].items()}
    return DenseScores(scores | score_paragraphs(results, references), per_video)


def score_paragraphs(results: Mapping[str, Events], references: Mapping[str, Sequence[Events]]) -> dict[str, float]:
    """Score each video's sentences as one caption, whatever their times."""
    truths = {name: list(map(_paragraph, annotators)) for name, annotators in _annotated(references).items()}
    predicted = {name: _paragraph(results.get(name, ())) for name in truths}
    scores = score_captions(predicted, truths).overall
    chosen = {f"paragraph {name}": scores[name] for name in ("CIDEr", "BLEU-4", "ROUGE-L")}
    return chosen | {"paragraph repetition": repetition(predicted.values())}


def tious(predicted: Events, annotated: Events) -> np.ndarray:
    """Return the temporal intersection over union of every pair of events, [predicted, annotated]."""
    starts, ends = _spans(predicted).T[:, :, None]
    true_starts, true_ends = _spans(annotated).T[:, None, :]
    intersection = (np.minimum(ends, true_ends) - np.maximum(starts, true_starts)).clip(min=0)
    union = np.maximum(ends, true_ends) - np.minimum(starts, true_starts)
    return intersection / (union + 1e-8)  # The challenge's script has this guard, which decides exact ties.


def _spans(events: Events) -> np.ndarray:
    return np.array([(event.start, event.end) for event in events], dtype=float).reshape(-1, 2)


def _annotated(references: Mapping[str, Sequence[Events]]) -> dict[str, list[Events]]:
    """Return the references, sorted by video, without the annotators and the videos that have no events."""
    return {name: list(filter(None, annotators)) for name, annotators in sorted(references.items()) if any(annotators)}


def _sentences(events: Events) -> list[str]:
    return [tokenize(event.sentence) for event in events]


def _paragraph(events: Events) -> str:
    return " ".join(_sentences(sorted(events)))


def _video(results: Events, annotators: Sequence[Events]) -> _Video:
    predicted = sorted(results)
    annotations = [_Annotation(_sentences(events), tious(predicted, events)) for events in map(sorted, annotators)]
    return _Video(_sentences(predicted), annotations)


def _scores_at(threshold: float, videos: list[_Video], meteor: Meteor | None) -> dict[str, float]:
    """Return the scores of detection and of captioning at one tIoU threshold."""
    precision, recall = 100 * np.mean([_detection(video, threshold) for video in videos], axis=0)
    groups = [_matched_pairs(video, threshold) for video in videos if video.predicted]
    means = score_apart(groups).sum(axis=0) / len(videos)
    scores = dict(zip(NAMES, means.tolist(), strict=True))
    if meteor:
        scores["METEOR"] = 100 * sum(meteor(pairs)[0] for pairs in groups) / len(videos)
    return {"precision": float(precision), "recall": float(recall), "F1": f1(precision, recall), **scores}


def _detection(video: _Video, threshold: float) -> tuple[float, float]:
    """Return precision and recall, each against the annotator for whom it is highest."""
    by_annotator = [annotation.tious > threshold for annotation in video.annotations]
    precision = max(hits.any(axis=1).sum() for hits in by_annotator) / max(1, len(video.predicted))
    recall = max(hits.any(axis=0).mean() for hits in by_annotator)
    return precision, recall


def _matched_pairs(video: _Video, threshold: float) -> list[Pair]:
    """Pair each predicted sentence with every reference that it overlaps enough, or else with nonsense."""
    pairs = []
    for event, sentence in enumerate(video.predicted):
        references = video.references(event, lambda tiou: tiou >= threshold)
        pairs += [(sentence, reference) for reference in references or [_NONSENSE]]
    return pairs


def _same_sentences(videos: list[_Video]) -> float:
    """Return, of the events that match at tIoU 0.5, the share × 100 whose sentence is a match's, word for word."""
    is_same = []
    for video in videos:
        for event, sentence in enumerate(video.predicted):
            if references := video.references(event, lambda tiou: tiou > 0.5):
                is_same.append(sentence in references)
    return 100 * fmean(is_same) if is_same else 0.0


def _soda(video: _Video, similarity: Callable[[Sequence[Pair]], list[float]]) -> float:
    """Return the F1 × 100 of the best one-to-one matching that keeps events in order, as a mean over annotators."""
    scores = []
    for references, overlaps in video.annotations:
        rows, columns = overlaps.nonzero()
        worth = np.zeros_like(overlaps)
        if pairs := [(video.predicted[row], references[column]) for row, column in zip(rows, columns, strict=True)]:
            worth[rows, columns] = overlaps[rows, columns] * similarity(pairs)
        # By dynamic programming, best[j] is the most that the predictions so far can earn from the first j references.
        best = np.zeros(len(references) + 1)
        for row in worth:
            best[1:] = np.maximum.accumulate(np.maximum(best[1:], best[:-1] + row))
        scores.append(200 * float(best[-1]) / sum(overlaps.shape))
    return fmean(scores)


def _rouge(pairs: Sequence[Pair]) -> list[float]:
    return [rouge_l(candidate, [reference]) for candidate, reference in pairs]
