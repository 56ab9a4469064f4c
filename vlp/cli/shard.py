"""`vlp shard` writes captioned images as WebDataset shards."""

import argparse
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from vlp.cli.parser import Parser, add_column_flags, chosen_columns, positive
from vlp.data.annotations import read_captions
from vlp.data.files import IMAGE_SUFFIXES, Folder, Found
from vlp.data.records import Captioned, Split
from vlp.data.rules import DEFAULT_HOLD_OUT, MAX_HOLD_OUT
from vlp.data.shards.writer import Encoded, claim_shard_folder, to_jpeg, write_shards
from vlp.errors import BadSample, UserError
from vlp.settings import within
from vlp.system import in_parallel

log = logging.getLogger(__name__)

Located = tuple[Captioned, Path]


def main(arguments: Sequence[str]) -> None:
    flags = _parse(arguments)
    claim_shard_folder(flags.output)
    listed = read_captions(flags.annotations, chosen_columns(flags))
    images = flags.images or (flags.annotations if flags.annotations.is_dir() else flags.annotations.parent)
    if not images.is_dir():
        raise UserError(f"{images} is not a folder; point --images at the folder of the images")
    found = Folder(images, IMAGE_SUFFIXES).find_all(sample.file for sample in listed)
    samples = _in_split(listed, found, flags)
    located = _locate(samples, found)
    random.Random(flags.seed).shuffle(located)  # Sources are often sorted, and training shuffles only locally.
    sizes = write_shards(_encode_all(located, flags.max_side), flags.output, flags.samples_per_shard)
    log.info("wrote %s images in %s shard(s) to %s", f"{sum(sizes):,}", f"{len(sizes):,}", flags.output)
    if failed := len(samples) - sum(sizes):
        raise UserError(f"{failed:,} of {len(samples):,} images were left out; each is named above")


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="vlp shard", description="Write captioned images as WebDataset shards.")
    add = parser.add_argument
    add("annotations", type=Path, help="COCO or Karpathy JSON, Flickr tokens, a table, or a folder with .txt files")
    add("--images", type=Path, metavar="DIR", help="where the images are (default: the annotations' folder)")
    add("--output", type=Path, metavar="DIR", required=True, help="a folder that holds no shards yet")
    add("--samples_per_shard", type=positive, metavar="N", default=1000, help="default: %(default)s")
    add(
        "--split",
        choices=["train", "val", "test", "all"],
        default="train",
        help="default: train, which leaves out the images that finetuning validates or tests on",
    )
    add(
        "--hold_out",
        type=float,
        metavar="SHARE",
        default=DEFAULT_HOLD_OUT,
        help="finetuning's --data.hold_out, for a source with no val split (default: %(default)s)",
    )
    add("--max_side", type=positive, metavar="N", default=640, help="limit of the shorter side (default: %(default)s)")
    add("--seed", type=int, default=0, help="the seed of the shuffle (default: %(default)s)")
    add_column_flags(parser)
    flags = parser.parse_args(arguments)
    within(0, MAX_HOLD_OUT, "--", flags, "hold_out")
    return flags


def _in_split(samples: list[Captioned], found: Mapping[str, Found], flags: argparse.Namespace) -> list[Captioned]:
    """Return the samples of the split that is asked for."""
    chosen = samples
    if flags.split != "all":
        by_split = _as_in_finetuning(samples, found, flags.hold_out)
        if not (chosen := by_split[flags.split]):
            others = [split for split in sorted(by_split) if by_split[split]]
            remedy = f"give --split {' or '.join([*others, 'all'])}"
            raise UserError(f"{flags.annotations} has no {flags.split} split; {remedy}")
        counts = f"{len(chosen):,} of {len(samples):,} images"
        log.info("taking the %s split: %s; --split all takes every one", flags.split, counts)
    if not any(sample.captions for sample in chosen):
        raise UserError(
            f"{flags.annotations} has no captions for these images; give a file of captions, or another --split"
        )
    return chosen


def _as_in_finetuning(
    samples: list[Captioned], found: Mapping[str, Found], hold_out: float
) -> dict[Split, list[Captioned]]:
    """Divide the samples as finetuning does. Those with no caption stay in their split, to be reported."""
    # These import torch, for which `--help` and a mistyped flag should not wait.
    from vlp.data.entries import Entry
    from vlp.data.sample import Sample
    from vlp.data.splits import divided

    paths = {file: path for file, path in found.items() if isinstance(path, Path)}
    entries = [
        Entry(Sample(sample.id, None, sample.captions), sample.split, paths.get(sample.file)) for sample in samples
    ]
    ids = divided(entries, hold_out)
    return {split: [sample for sample in samples if sample.id in ids[split]] for split in ids}


def _locate(samples: list[Captioned], found: Mapping[str, Found]) -> list[Located]:
    """Return the captioned samples whose file exists. The others are named, unless that is all of them."""
    located = [(sample, path) for sample in samples if isinstance(path := found[sample.file], Path)]
    faults = [str(error) for sample in samples if isinstance(error := found[sample.file], BadSample)]
    if not located:
        raise UserError(f"found none of the {len(samples):,} images ({faults[0]}); point --images at their folder")
    for message in faults + [f"{sample.file} has no caption" for sample, _ in located if not sample.captions]:
        log.warning("%s", message)
    return [(sample, path) for sample, path in located if sample.captions]


def _encode_all(located: list[Located], max_side: int) -> Iterator[Encoded]:
    results = in_parallel(partial(_encode, max_side=max_side), located)
    with logging_redirect_tqdm([logging.getLogger("vlp")]):
        for result in tqdm(results, total=len(located), unit=" images", leave=False, disable=None):
            if isinstance(result, BadSample):
                log.warning("%s", result)
            else:
                yield result


def _encode(located: Located, max_side: int) -> Encoded:
    sample, path = located
    try:
        return Encoded(sample, to_jpeg(path.read_bytes(), max_side))
    except (BadSample, OSError) as error:
        raise BadSample(f"{path}: {getattr(error, 'strerror', None) or error}") from None
