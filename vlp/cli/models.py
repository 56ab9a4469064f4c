"""What the commands that use a model share: their flags, and how they print results."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tqdm import tqdm

from vlp.cli.parser import positive
from vlp.errors import BadSample, UserError, some
from vlp.system import keep_freed_memory

if TYPE_CHECKING:
    from vlp.pretrained import Model, Region

log = logging.getLogger(__name__)

Result = TypeVar("Result")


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
    from vlp.generation import Decoding

    return {entry.name: value for entry in fields(Decoding) if (value := getattr(flags, entry.name)) is not None}


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR", help="a saved model, a checkpoint or a GIT checkpoint")
    parser.add_argument("--device", help="cpu, cuda, cuda:1, ...; by default a GPU if there is one")
    parser.add_argument("--precision", choices=("fp32", "bf16", "int8"), default="fp32", help="int8 is for a CPU")
    parser.add_argument("--batch_size", type=positive, help="images at a time")


def load_model(flags: argparse.Namespace) -> "Model":
    from vlp.pretrained import load

    keep_freed_memory()
    return load(flags.model, flags.device, flags.precision)


def print_results(
    results: Iterable[tuple[Any, Result | BadSample]], lines: Callable[[Any, Result], Iterable[str]], asked: list[Path]
) -> None:
    """Each file's lines. An unreadable file is named, and the command fails once the rest are done."""
    done = failed = 0
    for file, result in tqdm(results, unit=" files", disable=None, delay=3, leave=False):
        if isinstance(result, BadSample):
            failed += 1
            log.error("skipped %s", result)
            continue
        done += 1
        for line in lines(file, result):
            print_result(line)
    if failed:
        raise UserError(f"{failed:,} of {done + failed:,} files could not be read")
    if not done:
        raise UserError(f"there are no images or clips in {some(asked)}")


def region_line(region: "Region", as_json: bool = False) -> str:
    if as_json:
        return json.dumps(region.as_record())
    box = ",".join(f"{edge:.{0 if max(region.box) > 1 else 3}f}" for edge in region.box)
    return f"{region.phrase}\t{box}\t{region.confidence:.2f}" + ("" if region.time is None else f"\t{region.time:.2f}")


def print_result(line: str) -> None:
    """At once, above the progress bar, and with a file name's bytes as they are."""
    with tqdm.external_write_mode():
        sys.stdout.buffer.write(os.fsencode(line + "\n"))
        sys.stdout.flush()
