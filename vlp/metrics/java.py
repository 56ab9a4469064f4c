"""METEOR and SPICE, from the Java programs in `pycocoevalcap`."""

import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vlp.errors import UserError
from vlp.metrics.captions import Id, tokenized


def meteor(predictions: Mapping[Id, str], references: Mapping[Id, Sequence[str]]) -> tuple[float, dict[Id, float]]:
    """METEOR 1.5 × 100 of raw captions: overall, and for each image."""
    _require_java("METEOR")
    from pycocoevalcap.meteor.meteor import Meteor

    inputs = _numbered(predictions, references)
    scorer = Meteor()
    try:
        overall, each = scorer.compute_score(*inputs)
    except (OSError, ValueError) as error:
        scorer.lock.release()  # it stays held after a failure, and the scorer's destructor would wait for it for ever
        raise UserError("METEOR's Java program stopped; check that `java` runs and has 2 GB of memory") from error
    return 100 * overall, {id_: 100 * score for id_, score in zip(predictions, each, strict=True)}


def spice(predictions: Mapping[Id, str], references: Mapping[Id, Sequence[str]]) -> tuple[float, dict[Id, float]]:
    """SPICE × 100 of raw captions: overall, and for each image."""
    _require_java("SPICE")
    from pycocoevalcap.spice import get_stanford_models as parser
    from pycocoevalcap.spice.spice import Spice

    # Left to itself, `Spice()` would start a download that has no time limit.
    if not Path(parser.SPICEDIR, parser.SPICELIB, f"{parser.JAR}.jar").exists():
        raise UserError(f"SPICE needs Stanford's parser; download it once with `{sys.executable} -m {parser.__name__}`")
    try:
        overall, each = Spice().compute_score(*_numbered(predictions, references))
    except subprocess.CalledProcessError as error:
        raise UserError("SPICE's Java program stopped; run it with Java 8 and 8 GB of memory") from error
    return 100 * float(overall), {id_: 100 * score["All"]["f"] for id_, score in zip(predictions, each, strict=True)}


def _require_java(metric: str) -> None:
    if find_spec("pycocoevalcap") is None:
        raise UserError(f'{metric} needs pycocoevalcap and Java; run `pip install ".[java-metrics]"` in the repository')
    if shutil.which("java") is None:
        raise UserError(f"{metric} needs Java; install it, for example with `apt install default-jre-headless`")


def _numbered(predictions: Mapping[Id, str], references: Mapping[Id, Sequence[str]]) -> tuple[dict[int, Any], ...]:
    """References and candidates by position, since SPICE sorts its results by id."""
    candidates, truths = tokenized(predictions, references)
    return dict(enumerate(truths)), {position: [candidate] for position, candidate in enumerate(candidates)}
