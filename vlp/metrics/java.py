"""METEOR and SPICE, from the Java programs in `pycocoevalcap`."""

import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp.errors import UserError
from vlp.extras import remedy
from vlp.metrics.captions import Id, Pair, tokenized


def meteor(predictions: Mapping[Id, str], references: Mapping[Id, Sequence[str]]) -> tuple[float, dict[Id, float]]:
    """Return METEOR 1.5 × 100 of raw captions, overall and for each image."""
    overall, each = Meteor().score(*_numbered(predictions, references))
    return 100 * overall, {id_: 100 * score for id_, score in zip(predictions, each, strict=True)}


class Meteor:
    """One Java process for many small corpora. Its scores are from 0 to 1."""

    def __init__(self) -> None:
        if lack := lacking("METEOR"):
            raise UserError(lack)
        from pycocoevalcap.meteor import meteor

        self._scorer = meteor.Meteor()

    def __call__(self, pairs: Sequence[Pair]) -> tuple[float, list[float]]:
        """Return the score of the pairs as one corpus, and each pair's score."""
        candidates = {number: [candidate] for number, (candidate, _) in enumerate(pairs)}
        references = {number: [reference] for number, (_, reference) in enumerate(pairs)}
        return self.score(references, candidates)

    def score(self, references: dict[int, Any], candidates: dict[int, Any]) -> tuple[float, list[float]]:
        try:
            return self._scorer.compute_score(references, candidates)
        except (OSError, ValueError) as error:
            # The lock stays held after a failure, and the destructor would wait for it for ever.
            self._scorer.lock.release()
            raise UserError("METEOR's Java program stopped; check that `java` runs and has 2 GB of memory") from error


def spice(predictions: Mapping[Id, str], references: Mapping[Id, Sequence[str]]) -> tuple[float, dict[Id, float]]:
    """Return SPICE × 100 of raw captions, overall and for each image."""
    if lack := lacking("SPICE"):
        raise UserError(lack)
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


def lacking(metric: str) -> str | None:
    """Return a line that says what to install for a metric, or None if it can run."""
    if line := remedy("pycocoevalcap", metric, extra="java-metrics"):
        return line
    if shutil.which("java") is None:
        return f"{metric} needs Java; install it, for example with `apt install default-jre-headless`"
    return None


def _numbered(predictions: Mapping[Id, str], references: Mapping[Id, Sequence[str]]) -> tuple[dict[int, Any], ...]:
    """Return the tokenised references and candidates, keyed by position, since SPICE sorts its results by id."""
    candidates, truths = tokenized(predictions, references)
    return dict(enumerate(truths)), {position: [candidate] for position, candidate in enumerate(candidates)}
