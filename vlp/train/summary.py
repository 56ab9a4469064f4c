"""`summary.json`: what `vlp compare` needs of a finished run."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from vlp.data.records import Split
from vlp.data.splits import Splits
from vlp.metrics.comparison import FORMAT_VERSION, SUMMARY
from vlp.pretrained import Model
from vlp.system import write_atomically
from vlp.tasks.results import EvalResult
from vlp.train.logging import read_history


def write_summary(
    folder: Path, model: Model, metric: str, outcomes: Mapping[Split, EvalResult], splits: Splits
) -> None:
    history, parameters = read_history(folder), list(model.network.parameters())
    seconds = sum(line["seconds"] for line in history)
    summary = {
        "format_version": FORMAT_VERSION,
        "metric": metric,
        "parameters": sum(one.numel() for one in parameters),
        "trained_parameters": sum(one.numel() for one in parameters if one.requires_grad),
        "training_seconds": seconds,
        "pairs_per_second": sum(line["samples_per_second"] * line["seconds"] for line in history) / seconds,
        "splits": {split: _of_split(outcome, splits, split) for split, outcome in outcomes.items() if outcome.scores},
    }
    write_atomically(folder / SUMMARY, json.dumps(summary).encode())


def _of_split(outcome: EvalResult, splits: Splits, split: Split) -> dict[str, object]:
    """Items are in the order of their truths, so that runs pair up whatever the order of their annotation files."""
    scored = sorted(
        (
            ascii(
                (
                    splits[split][one.place].key,
                    one.question,
                    sorted(one.references),
                    one.timeline and one.timeline.truth,
                )
            ),
            one.score,
        )
        for one in outcome.scored
        if one.score is not None
    )
    return {
        "scores": outcome.scores,
        "intervals": outcome.intervals,
        "samples_per_second": len(splits[split]) / outcome.seconds,
        "truth": hashlib.sha256("".join(truth for truth, _ in scored).encode()).hexdigest()[:16],
        "items": [round(score, 4) for _, score in scored],
    }
