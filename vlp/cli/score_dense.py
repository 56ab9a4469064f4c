"""`vlp score dense` scores the events that a system found in long videos, and their sentences."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from pathlib import Path
from typing import get_args

from vlp.cli.parser import print_table
from vlp.data.annotations.events import read_events
from vlp.data.annotations.source import report_skipped
from vlp.data.names import Names
from vlp.data.records import Event, Split
from vlp.errors import UserError, some
from vlp.metrics import java
from vlp.metrics.dense import score_dense

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(score=_score)
    add = parser.add_argument
    add("results", type=Path, help="a submission, an annotation file, or the lines of `vlp events --json`")
    add("references", type=Path, nargs="+", help="ActivityNet Captions or YouCook2, a file for each annotator")
    add("--split", choices=get_args(Split), help="of YouCook2; by default those that the results are in")
    add("--no_meteor", action="store_true", help="leave out METEOR and SODA_c, which take Java")


def _score(flags: Namespace) -> None:
    annotated = [pair for file in flags.references for pair in read_events(file).items()]
    results = _results(flags.results, Names.of_videos(name for name, _ in annotated))
    splits = {flags.split} if flags.split else {video.split for name, video in annotated if name in results}
    references = defaultdict(list)
    for name, video in annotated:
        if video.split in splits and (name in results or not flags.subset):
            references[name].append(video.events)
    if missing := [name for name in references if name not in results]:
        log.warning(f"{len(missing):,} videos have no results, and score 0 unless --subset is given: {some(missing)}")
    if (lack := java.lacking("METEOR")) and not flags.no_meteor:
        log.info(f"{lack}. Without it there is no SODA_c, only SODA_c_ROUGE-L")
    scores = score_dense(results, references, None if lack or flags.no_meteor else java.Meteor()).overall
    if flags.json:
        print(json.dumps(scores))
    else:
        print_table(scores, intervals={})


def _results(path: Path, names: Names) -> dict[str, tuple[Event, ...]]:
    """Return each video's predicted events, under the name that the references give that video."""
    results: dict[str, tuple[Event, ...]] = {}
    unknown = []
    for name, video in read_events(path).items():
        if (known := names.find(name)) is None:
            unknown.append(name)
        elif known in results:
            raise UserError(f"{path} has {known} under two names; keep one")
        else:
            results[str(known)] = video.events
    if not results:
        raise UserError(f"{path} has no video of the references: {some(unknown)}")
    report_skipped(path, "videos that have no references", unknown)
    return results
