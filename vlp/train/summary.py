"""`summary.json`: what `vlp compare` needs of a finished run."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from vlp.data.records import Split
from vlp.data.sample import Sample
from vlp.data.splits import Splits
from vlp.metrics.comparison import FORMAT_VERSION, SUMMARY
from vlp.pretrained import Model
from vlp.system import write_atomically
from vlp.tasks.results import EvalResult, ScoredPrediction
from vlp.train.logging import read_history


def write_summary(folder: Path, model: Model, metric: str, results: Mapping[Split, EvalResult], splits: Splits) -> None:
    history, parameters = read_history(folder), list(model.network.parameters())
    seconds = sum(line["seconds"] for line in history)
    summary = {
        "format_version": FORMAT_VERSION,
        "metric": metric,
        "parameters": sum(parameter.numel() for parameter in parameters),
        "trained_parameters": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        "training_seconds": seconds,
        "pairs_per_second": sum(line["samples_per_second"] * line["seconds"] for line in history) / seconds,
        "splits": {split: _of_split(result, splits, split) for split, result in results.items() if result.scores},
    }
    write_atomically(folder / SUMMARY, json.dumps(summary).encode())


def _of_split(result: EvalResult, splits: Splits, split: Split) -> dict[str, object]:
    """Summarise one split. Items are sorted by their truths, so two runs pair up whatever their files' order."""
    scored = sorted(
        (_truth(prediction, splits[split][prediction.place]), prediction.score)
        for prediction in result.scored
        if prediction.score is not None
    )
    return {
        "scores": result.scores,
        "intervals": result.intervals,
        "samples_per_second": len(splits[split]) / result.seconds,
        "truth": hashlib.sha256("".join(truth for truth, _ in scored).encode()).hexdigest()[:16],
        "items": [round(score, 4) for _, score in scored],
    }


def _truth(prediction: ScoredPrediction, sample: Sample) -> str:
    """Return all that a prediction was scored against, as text."""
    events = prediction.timeline and prediction.timeline.truth
    return ascii((sample.key, prediction.question, sorted(prediction.references), events))
