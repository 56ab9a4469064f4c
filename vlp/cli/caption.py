"""`vlp caption`"""

import argparse
import json
import logging
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from vlp.cli.models import add_model_flags, add_search_flags, decoding_flags, load_model, print_results, region_line
from vlp.cli.parser import Parser, positive
from vlp.data.files import MEDIA_SUFFIXES, walk

if TYPE_CHECKING:
    from vlp.pretrained import Caption

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = Parser(prog="vlp caption", description="Describe images and clips, one line each.")
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE_OR_FOLDER")
    add_model_flags(parser)
    parser.add_argument("--json", action="store_true", help="print lines of {file, caption, confidence, truncated}")
    parser.add_argument("--ground", action="store_true", help="also give each phrase a box, in pixels")
    parser.add_argument("--seed", type=int, default=0, help="for --sample")
    add_search_flags(parser)
    steer = parser.add_argument_group("steering").add_argument
    steer("--count", type=positive, default=1, help="different captions for each file, a line each")
    steer("--style", help="one that the model was finetuned on, such as positive")
    steer("--prefix", default="", metavar="TEXT", help="what each caption begins with")
    for flag, verb in (("--include", "must"), ("--exclude", "must not")):
        steer(
            flag, type=_commas, nargs="+", action="extend", default=[], metavar="WORD", help=f"words that {verb} appear"
        )
    _caption(parser.parse_intermixed_args(arguments))


def _commas(text: str) -> list[str]:
    return text.split(",")


def _caption(flags: argparse.Namespace) -> None:
    model = load_model(flags)
    files = walk(flags.files, model.readable_suffixes(MEDIA_SUFFIXES))
    options = {name: getattr(flags, name) for name in ("batch_size", "seed", "count", "style", "prefix", "ground")}
    options |= {name: list(chain.from_iterable(getattr(flags, name))) for name in ("include", "exclude")}
    results = model.stream(files, **options, **decoding_flags(flags))
    print_results(results, partial(_lines, flags), flags.files)


def _lines(flags: argparse.Namespace, file: Path, captions: list["Caption"]) -> Iterator[str]:
    for caption in captions:
        if flags.json:
            yield json.dumps({"file": str(file)} | caption.as_record(flags.ground))
        else:
            if caption.truncated:
                log.warning("%s: the caption ran into the length limit; raise --max_length", file)
            yield f"{file}\t{caption.text}"
            yield from (f"\t{region_line(region)}" for region in caption.regions)
