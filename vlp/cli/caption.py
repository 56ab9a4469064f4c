"""`vlp caption`"""

import argparse
import json
import logging
import os
import sys
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from vlp.cli.parser import Parser, positive
from vlp.data.files import FEATURE_SUFFIXES, MEDIA_SUFFIXES, walk
from vlp.errors import BadSample, UserError, some
from vlp.system import keep_freed_memory

if TYPE_CHECKING:
    from vlp.pretrained import Model

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = Parser(prog="vlp caption", description="Describe images and clips, one line each.")
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE_OR_FOLDER")
    add_model_flags(parser)
    parser.add_argument("--json", action="store_true", help="print lines of {file, caption, confidence}")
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


def add_search_flags(parser: argparse.ArgumentParser) -> None:
    search = parser.add_argument_group("search", "The defaults are the model's own.")
    search.add_argument("--beam_size", type=positive, help="1 is greedy search")
    search.add_argument("--min_length", type=int, help="in tokens")
    search.add_argument("--max_length", type=positive, help="in tokens")
    search.add_argument("--length_penalty", type=float, help="above 0 favours longer captions")
    search.add_argument("--no_repeat_ngram", type=int, help="no run of this many tokens comes twice")
    search.add_argument("--sample", action="store_true", default=None, help="draw words at random")
    search.add_argument("--temperature", type=float, help="for --sample")
    search.add_argument("--top_k", type=int, help="for --sample")
    search.add_argument("--top_p", type=float, help="for --sample")


def decoding_flags(flags: argparse.Namespace) -> dict[str, Any]:
    """Those that were given."""
    from vlp.search import Decoding

    return {entry.name: value for entry in fields(Decoding) if (value := getattr(flags, entry.name)) is not None}


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR", help="a saved model, a checkpoint or a GIT checkpoint")
    parser.add_argument("--device", help="cpu, cuda, cuda:1, ...; by default a GPU if there is one")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    parser.add_argument("--batch_size", type=positive, help="images at a time")


def load_model(flags: argparse.Namespace) -> "Model":
    from vlp.pretrained import load

    keep_freed_memory()
    return load(flags.model, flags.device, flags.precision)


def _caption(flags: argparse.Namespace) -> None:
    model = load_model(flags)
    files = walk(flags.files, MEDIA_SUFFIXES if model.network.tower else FEATURE_SUFFIXES)
    options = {name: getattr(flags, name) for name in ("batch_size", "seed", "count", "style", "prefix")}
    options |= {name: list(chain.from_iterable(getattr(flags, name))) for name in ("include", "exclude")}
    results = model.stream(files, **options, **decoding_flags(flags))
    done = failed = 0
    for file, result in tqdm(results, unit=" files", disable=None, delay=3, leave=False):
        if isinstance(result, BadSample):
            failed += 1
            log.error("skipped %s", result)
            continue
        done, name = done + 1, str(file)
        for text, confidence in result:
            record = {"file": name, "caption": text, "confidence": round(confidence, 6)}
            print_result(json.dumps(record) if flags.json else f"{name}\t{text}")
    if failed:
        raise UserError(f"{failed:,} of {done + failed:,} files could not be read")
    if not done:
        raise UserError(f"there are no images or clips in {some(flags.files)}")


def print_result(line: str) -> None:
    """At once, above the progress bar, and with a file name's bytes as they are."""
    with tqdm.external_write_mode():
        sys.stdout.buffer.write(os.fsencode(line + "\n"))
        sys.stdout.flush()
