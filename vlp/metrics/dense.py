"""Dense video description: the ActivityNet challenge's scores, SODA_c (Fujita et al. 2020), and paragraphs."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vlp.errors import UserError
from vlp.metrics.captions import NAMES, Pair, score_apart, score_captions
from vlp.metrics.diversity import repetition
from vlp.metrics.ptb import tokenize
from vlp.metrics.rouge import rouge_l

if TYPE_CHECKING:
    from vlp.data.records import Event

THRESHOLDS = (0.3, 0.5, 0.7, 0.9)
_NONSENSE = "qzxjvkwq"  # the reference of an event that matches none

Events = Sequence["Event"]
Meteor = Callable[[Sequence[Pair]], tuple[float, list[float]]]  # of tokenised pairs: together, and each


class DenseScores(NamedTuple):
    overall: dict[str, float]
    per_video: dict[str, float]  # SODA_c on ROUGE-L


class _Video(NamedTuple):
    """Tokenised and in order. Each annotator has sentences, and a tIoU for each prediction and each of those."""

    written: list[str]
    annotators: list[tuple[list[str], np.ndarray]]


def score_dense(
    results: Mapping[str, Events], references: Mapping[str, Sequence[Events]], meteor: Meteor | None = None
) -> DenseScores:
    """× 100: each score is found for each video that has references, and averaged. One with no results scores 0."""
    videos = {name: _video(results.get(name, ()), own) for name, own in sorted(references.items()) if any(own)}
    if not videos:
        raise UserError("the references hold no events")
    every = list(videos.values())
    per_video = {name: _soda(video, _rouge) for name, video in videos.items()}
    scores = {"SODA_c": fmean(_soda(video, lambda pairs: meteor(pairs)[1]) for video in every)} if meteor else {}
    scores["SODA_c_ROUGE-L"] = fmean(per_video.values())
    by_threshold = {threshold: _at(threshold, every, meteor) for threshold in THRESHOLDS}
    scores |= {name: fmean(one[name] for one in by_threshold.values()) for name in by_threshold[0.5]}
    scores["F1"] = _f1(scores["precision"], scores["recall"])
    scores["same_sentence"] = _same_sentences(every)
    scores |= {f"{name}@{threshold}": score for threshold, one in by_threshold.items() for name, score in one.items()}
    return DenseScores(scores | score_paragraphs(results, references), per_video)


def score_paragraphs(results: Mapping[str, Events], references: Mapping[str, Sequence[Events]]) -> dict[str, float]:
    """Each video's sentences as one caption, whatever their times."""
    truths = {name: list(map(_joined, filter(None, own))) for name, own in sorted(references.items()) if any(own)}
    written = {name: _joined(results.get(name, ())) for name in truths}
    scores = score_captions(written, truths).overall
    chosen = {f"paragraph {name}": scores[name] for name in ("CIDEr", "BLEU-4", "ROUGE-L")}
    return chosen | {"paragraph repetition": repetition(written.values())}


def tious(ones: Events, others: Events) -> np.ndarray:
    """[ones, others]"""
    first, second = (np.array([event[:2] for event in events], dtype=float).reshape(-1, 2) for events in (ones, others))
    starts, ends = (np.broadcast_arrays(first[:, None, edge], second[None, :, edge]) for edge in (0, 1))
    shared = (np.minimum(*ends) - np.maximum(*starts)).clip(min=0)
    return shared / (np.maximum(*ends) - np.minimum(*starts) + 1e-8)  # the challenge's guard, which decides exact ties


def _joined(events: Events) -> str:
    return " ".join(tokenize(event.sentence) for event in sorted(events))


def _video(results: Events, annotators: Sequence[Events]) -> _Video:
    written, truths = sorted(results), [sorted(events) for events in annotators if events]
    sentences = [[tokenize(event.sentence) for event in events] for events in (written, *truths)]
    return _Video(sentences[0], [(own, tious(written, one)) for own, one in zip(sentences[1:], truths, strict=True)])


def _at(threshold: float, videos: list[_Video], meteor: Meteor | None) -> dict[str, float]:
    precision, recall = 100 * np.mean([_detection(video, threshold) for video in videos], axis=0)
    groups = [_matches(video, threshold) for video in videos if video.written]
    scores = dict(zip(NAMES, (score_apart(groups).sum(axis=0) / len(videos)).tolist(), strict=True))
    if meteor:
        scores["METEOR"] = 100 * sum(meteor(pairs)[0] for pairs in groups) / len(videos)
    return {"precision": float(precision), "recall": float(recall), "F1": _f1(precision, recall), **scores}


def _detection(video: _Video, threshold: float) -> np.ndarray:
    """Precision and recall, each by the annotator who gives the most."""
    hits = [overlaps > threshold for _, overlaps in video.annotators]
    return np.max([(one.any(axis=1).sum() / max(1, len(one)), one.any(axis=0).mean()) for one in hits], axis=0)


def _matches(video: _Video, threshold: float) -> list[Pair]:
    pairs = []
    for row, written in enumerate(video.written):
        truths = [own[at] for own, overlaps in video.annotators for at in np.flatnonzero(overlaps[row] >= threshold)]
        pairs += [(written, truth) for truth in truths or [_NONSENSE]]
    return pairs


def _same_sentences(videos: list[_Video]) -> float:
    """Of the events that match at tIoU 0.5, the share whose sentence is, word for word, that of a match."""
    same = [
        any(own[at] == written for own, overlaps in video.annotators for at in np.flatnonzero(overlaps[row] > 0.5))
        for video in videos
        for row, written in enumerate(video.written)
        if any((overlaps[row] > 0.5).any() for _, overlaps in video.annotators)
    ]
    return 100 * fmean(same or [0])


def _soda(video: _Video, similarity: Callable[[Sequence[Pair]], list[float]]) -> float:
    """The F1 of the best matching that keeps both stories in order, as the mean over the annotators."""
    scores = []
    for truths, overlaps in video.annotators:
        rows, columns = overlaps.nonzero()
        worth = np.zeros_like(overlaps)
        if pairs := [(video.written[row], truths[column]) for row, column in zip(rows, columns, strict=True)]:
            worth[rows, columns] = overlaps[rows, columns] * similarity(pairs)
        best = np.zeros(len(truths) + 1)
        for row in worth:
            best[1:] = np.maximum.accumulate(np.maximum(best[1:], best[:-1] + row))
        scores.append(200 * float(best[-1]) / sum(overlaps.shape))
    return fmean(scores)


def _rouge(pairs: Sequence[Pair]) -> list[float]:
    return [rouge_l(written, [truth]) for written, truth in pairs]


def _f1(precision: float, recall: float) -> float:
    return float(2 * precision * recall / (precision + recall)) if precision else 0.0
