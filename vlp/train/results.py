"""What a run or an evaluation leaves for people and for benchmark servers: predictions, scores and a page."""

import hashlib
import json
import random
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import get_args

from PIL import Image

from vlp.data.media.sources import Media, pictures, present
from vlp.data.media.tensors import even_times
from vlp.data.records import Split
from vlp.data.sample import Sample
from vlp.data.splits import Splits
from vlp.errors import BadSample
from vlp.outputs import begins_with, claim, write_output
from vlp.report import Example, write_report
from vlp.report.page import page_with
from vlp.system import write_atomically
from vlp.tasks.results import EvalResult, ScoredPrediction
from vlp.train.logging import read_history

_EACH_GALLERY = 6
_REPORT, _SCORES = "report.html", "scores.json"
_RECEIPT = ".vlp-evaluate"  # It lists the digests of the JSON files, which look like those of any other system.

_is_evaluation_report = page_with("[^<]*", body=r'<header>\s*<h1>[^<]*</h1>\s*<dl class="facts">\s*<div><dt>Model<')
_looks_like_results = begins_with(rb'\{\n "(train|val|test)": \{\n|\[\{"\w+_id": |\{"(version|results)": |(\[\]|\{\})$')


def scores_of(outcomes: Mapping[Split, EvalResult]) -> dict[str, dict[str, float]]:
    return {split: outcome.scores for split, outcome in outcomes.items() if outcome.scores}


def claim_evaluation(folder: Path, splits: Iterable[Split]) -> None:
    """Raise if the results of evaluating `splits` would replace a file that `vlp evaluate` did not write."""
    claim(folder / _REPORT, _is_evaluation_report)
    for path in _json_paths(folder, splits):
        claim(path, partial(_is_from_evaluation, folder))


def write_evaluation(
    folder: Path, title: str, model: str, outcomes: Mapping[Split, EvalResult], splits: Splits
) -> None:
    """Write the results of `vlp evaluate`. Their receipt comes first, so that an interrupted command can run again."""
    claim_evaluation(folder, outcomes)
    existing = [path for path in _json_paths(folder, get_args(Split)) if path.is_file()]
    earlier = [path.read_bytes() for path in existing if _is_from_evaluation(folder, path)]
    digests = {_digest(content) for content in (*earlier, *_json_files(folder, outcomes).values())}
    write_atomically(folder / _RECEIPT, "\n".join(sorted(digests)).encode())
    write_results(folder, title, {"Model": model}, outcomes, splits)


def _is_from_evaluation(folder: Path, path: Path) -> bool:
    if (folder / _RECEIPT).exists():
        return _digest(path.read_bytes()) in (folder / _RECEIPT).read_text().split()
    report = folder / _REPORT  # Version 0.1 left no receipt, so its report vouches for the files beside it.
    return report.is_file() and _is_evaluation_report(report) and _looks_like_results(path)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _json_paths(folder: Path, splits: Iterable[Split]) -> list[Path]:
    return [*(folder / "predictions" / f"{split}.json" for split in splits), folder / _SCORES]


def _json_files(folder: Path, outcomes: Mapping[Split, EvalResult]) -> dict[Path, bytes]:
    predictions = [json.dumps(outcome.predictions).encode() for outcome in outcomes.values()]
    scores = json.dumps(scores_of(outcomes), indent=1).encode()
    return dict(zip(_json_paths(folder, outcomes), [*predictions, scores], strict=True))


def write_results(
    folder: Path, title: str, facts: Mapping[str, str], outcomes: Mapping[Split, EvalResult], splits: Splits
) -> None:
    for path, content in _json_files(folder, outcomes).items():
        write_output(path, content)
    shown = max(outcomes, key=lambda split: (bool(outcomes[split].scores), split == "test"))
    write_report(
        folder / _REPORT,
        title=title,
        facts=facts,
        history=read_history(folder),
        scores=scores_of(outcomes),
        intervals={split: outcome.intervals for split, outcome in outcomes.items()},
        galleries=_galleries(outcomes[shown].scored, splits[shown]),
        tables=outcomes[shown].tables,
    )


def write_unscored(
    folder: Path, title: str, facts: Mapping[str, str], heading: str, captioned: list[tuple[Sample, str]]
) -> None:
    examples = [
        Example(str(sample.key), _thumbnails(sample.media), text, [caption.text for caption in sample.texts])
        for sample, text in captioned
    ]
    history = read_history(folder)
    write_report(folder / _REPORT, title=title, facts=facts, history=history, galleries={heading: examples})


def _galleries(marked: list[ScoredPrediction], samples: Sequence[Sample]) -> dict[str, list[Example]]:
    ranked = sorted((one for one in marked if one.score is not None), key=lambda one: -(one.score or 0))
    count = min(_EACH_GALLERY, len(ranked) // 3)
    middle = ranked[count : len(ranked) - count] or marked
    chosen = {
        "Random": random.Random(0).sample(middle, min(_EACH_GALLERY, len(middle))),
        "Best": ranked[:count],
        "Worst": ranked[::-1][:count],
    }
    return {name: [_example(one, samples[one.place]) for one in ones] for name, ones in chosen.items() if ones}


def _example(marked: ScoredPrediction, sample: Sample) -> Example:
    """A clip is shown at the moments of its boxes, if it has any."""
    moments = sorted({one.time for one in marked.outlines if one.time is not None})[:4]
    frames = _thumbnails(sample.media, moments or even_times(10 if marked.timeline else 4))
    outlines = [[one for one in marked.outlines if one.time == time] for time in moments] or [list(marked.outlines)]
    texts = marked.prediction, marked.references, marked.score, marked.question
    return Example(str(sample.key), frames, *texts, outlines if marked.outlines else (), marked.timeline)


def _thumbnails(media: Media, at: Sequence[float] = tuple(even_times(4))) -> list[Image.Image]:
    try:
        return pictures(present(media), at, min_side=256)
    except BadSample:  # a clip may be damaged between the frames that the model saw
        return []
