"""A data set for finetuning: samples to train, validate and test on, with no image on both sides."""

import filecmp
import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from vlp.data.entries import Entry
from vlp.data.files import coco_number
from vlp.data.samples import Split
from vlp.data.source import Sample
from vlp.errors import UserError, some

log = logging.getLogger(__name__)

Splits = dict[Split, Sequence[Sample]]
Extra = Callable[[list[Entry]], list[Entry]]
MAX_MISSING_SHARE = 0.5  # beyond this it is the folder that is wrong, not some files


def arrange(named: Mapping[Split, list[Entry]], hold_out: float | None, more: Extra = lambda train: []) -> Splits:
    """The data named as "train" by its own splits, with what is named as "val" or "test" in place of those.

    Data with no splits is for training, and the share `hold_out` of it validates if nothing else does. With None,
    nothing is to be trained, and such data is the test set. `more` gives what is only ever trained on.
    """
    by_split: dict[Split, list[Entry]] = defaultdict(list)
    for entry in named.get("train", ()):
        by_split[entry.split or ("test" if hold_out is None else "train")].append(entry)
    for split in named.keys() - {"train"}:
        by_split[split] = [entry for entry in named[split] if entry.split == split] or named[split]
    for split, entries in by_split.items():
        if hold_out is not None or split != "train":
            refuse_a_wrong_folder(entries, split)
    if hold_out is not None:
        for split in ("train", "val"):
            by_split[split] = _with_texts(by_split[split], split)
        if not by_split["val"]:
            by_split["train"], by_split["val"] = _held_out(by_split["train"], hold_out)
        if not by_split["train"]:
            raise UserError("there is nothing to train on: that needs a training split, or two images with text")
        by_split["train"] += more(by_split["train"])
        _refuse_overlap(by_split["train"], by_split["val"] + by_split["test"])
    return {split: [entry.sample for entry in entries] for split, entries in by_split.items() if entries}


def identity(splits: Splits) -> str:
    """What tells this data from any other, wherever its files lie."""
    digest = hashlib.sha256()
    for split in sorted(splits):
        for sample in splits[split]:
            digest.update(ascii((split, sample.key, sample.texts)).encode())
    return f"{len(splits['train']):,} training samples ({digest.hexdigest()[:8]})"


def _with_texts(entries: list[Entry], split: str) -> list[Entry]:
    if bare := [entry.sample.key for entry in entries if not entry.sample.texts]:
        log.warning("left %d images with no text out of the %s split: %s", len(bare), split, some(bare))
    return [entry for entry in entries if entry.sample.texts]


def _held_out(entries: list[Entry], share: float) -> tuple[list[Entry], list[Entry]]:
    """Chosen by name alone, so that every seed and every order of the file validates on the same images."""
    keys = {ascii(entry.sample.key) for entry in entries}
    images = sorted(keys, key=lambda key: hashlib.sha256(key.encode()).digest())
    # CIDEr needs a few images to mean anything, and thousands tell no more than one thousand.
    count = min(1000, max(round(share * len(images)), min(10, len(images) // 4), 1))
    chosen = set(images[:count])
    log.info("No validation data was named, so %d of the %d training images are held out", len(chosen), len(images))
    kept = [entry for entry in entries if ascii(entry.sample.key) not in chosen]
    return kept, [entry for entry in entries if ascii(entry.sample.key) in chosen]


def refuse_a_wrong_folder(entries: list[Entry], split: str) -> None:
    missing = [entry.missing for entry in entries if entry.missing]
    if len(missing) > MAX_MISSING_SHARE * len(entries):
        share = f"{len(missing):,} of the {len(entries):,} {split} files are missing"
        raise UserError(f"{share} ({missing[0]}); check that folder")


def _refuse_overlap(train: list[Entry], held_out: list[Entry]) -> None:
    """An image is the same by its file, by a copy of the same name, or by its COCO number in any year's naming."""
    namesakes = defaultdict(list)
    for entry in train:
        if entry.path:
            namesakes[_name(entry.path)].append(entry.path)

    def is_trained_on(path: Path) -> bool:
        return any(
            (coco_number(path.name) is not None and "coco" in (path.name + other.name).lower())
            or path.resolve() == other.resolve()
            or (path.is_file() and other.is_file() and filecmp.cmp(path, other, shallow=False))
            for other in namesakes.get(_name(path), ())
        )

    if both := [entry.path.name for entry in held_out if entry.path and is_trained_on(entry.path)]:
        raise UserError(f"{len(both):,} images are in both training and evaluation: {some(both)}; remove them from one")


def _name(path: Path) -> int | str:
    return coco_number(path.name) or path.resolve().name
