"""`vlp caption` describes images and clips."""

import argparse
import json
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from vlp.cli.models import add_model_flags, load_model, print_results, region_line
from vlp.cli.parser import Parser, add_search_flags, decoding_flags, positive
from vlp.data.files import MEDIA_SUFFIXES, walk
from vlp.data.text.cleaning import one_line

if TYPE_CHECKING:
    from vlp.pretrained import Caption

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = Parser(prog="vlp caption", description="Describe images and clips, one line each.")
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE_OR_FOLDER")
    add_model_flags(parser, required=False)
    parser.add_argument("--json", action="store_true", help="print lines of {file, caption, confidence, truncated}")
    parser.add_argument("--ground", action="store_true", help="also give each phrase a box, in pixels")
    parser.add_argument("--seed", type=int, default=0, help="the seed of --sample")
    add_search_flags(parser)
    _add_steering_flags(parser)
    flags = parser.parse_intermixed_args(arguments)

    model = load_model(flags)
    results = model.stream(
        walk(flags.files, model.readable_suffixes(MEDIA_SUFFIXES)),
        batch_size=flags.batch_size,
        seed=flags.seed,
        count=flags.count,
        prompt=flags.prompt,
        style=flags.style,
        prefix=flags.prefix,
        ground=flags.ground,
        include=_split_at_commas(flags.include),
        exclude=_split_at_commas(flags.exclude),
        **decoding_flags(flags),
    )
    print_results(results, partial(_lines, flags), flags.files)


def _add_steering_flags(parser: Parser) -> None:
    add = parser.add_argument_group("steering").add_argument
    add("--count", type=positive, default=1, help="different captions for each file, a line each")
    add("--prompt", metavar="TEXT", help="ask SmolVLM or an lm preset for this, instead of a caption")
    add("--style", help="a style that the model was finetuned on, such as positive")
    add("--prefix", default="", metavar="TEXT", help="what each caption begins with")
    add("--include", nargs="+", action="extend", default=[], metavar="WORD", help="words that must appear")
    add("--exclude", nargs="+", action="extend", default=[], metavar="WORD", help="words that must not appear")


def _split_at_commas(arguments: list[str]) -> list[str]:
    return [word for argument in arguments for word in argument.split(",")]


def _lines(flags: argparse.Namespace, file: Path, captions: list["Caption"]) -> Iterator[str]:
    for caption in captions:
        if flags.json:
            yield json.dumps({"file": str(file)} | caption.as_record(flags.ground))
        else:
            if caption.truncated:
                log.warning("%s: the caption ran into the length limit; raise --max_length", file)
            yield f"{file}\t{one_line(caption.text)}"
            yield from (f"\t{region_line(region)}" for region in caption.regions)
