"""A data set for finetuning: samples to train, validate and test on, with no image on both sides."""

import filecmp
import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vlp.data.features import RegionTable
from vlp.data.files import FEATURE_SUFFIXES, Folder, coco_number, walk
from vlp.data.media import Deferred, Media, by_suffix
from vlp.data.samples import Split
from vlp.data.shard import Shard
from vlp.data.shard_list import list_shards
from vlp.data.source import Sample
from vlp.errors import BadSample, UserError, some

log = logging.getLogger(__name__)

Splits = dict[Split, Sequence[Sample]]
MAX_MISSING_SHARE = 0.5  # beyond this it is the folder that is wrong, not some files


class Entry(NamedTuple):
    """A sample, with what is needed to put it in a split."""

    sample: Sample
    split: Split | None
    path: Path | None  # of its image, clip or features, where that is a file of its own


def located(
    records: Iterable[tuple[Any, str, tuple[Any, ...], Split | None]], root: Path, suffixes: Iterable[str]
) -> list[Entry]:
    """Find the media of each (id, file, texts, split) in a folder of media or of features, or in a table of regions."""
    find = _finder(root, frozenset(suffixes))
    entries, missing = [], []
    for key, file, texts, split in records:
        try:
            media, path = find(key, file)
        except BadSample as fault:  # it keeps its slot, so the order of the rest does not depend on it
            missing.append(file)
            media, path = Deferred(partial(_raise, str(fault))), None
        entries.append(Entry(Sample(key, media, texts), split, path))
    if len(missing) > MAX_MISSING_SHARE * len(entries):
        raise UserError(
            f"{len(missing):,} of {len(entries):,} files are not in {root} ({some(missing, 3)}); check that folder"
        )
    return entries


def in_shards(pattern: str) -> list[Entry]:
    """Every sample's captions are read now, and its media when it is needed."""
    entries = []
    for path, count in list_shards(pattern):
        shard = Shard(path)
        for number in range(max(count, len(shard))):
            try:
                sample = shard.read(number)
                key = sample.key.removeprefix(f"{path.parent}/")  # so that shards may move
                entries.append(Entry(sample._replace(key=key), None, path / key))
            except BadSample as fault:
                log.warning("left out %s", fault)
    return entries


def arrange(named: Mapping[Split, list[Entry]], hold_out: float | None) -> Splits:
    """The data named as "train" by its own splits, with what is named as "val" or "test" in place of those.

    Data with no splits is for training, and the share `hold_out` of it validates if nothing else does. With None,
    nothing is to be trained, and such data is the test set.
    """
    by_split: dict[Split, list[Entry]] = defaultdict(list)
    for entry in named.get("train", ()):
        by_split[entry.split or ("test" if hold_out is None else "train")].append(entry)
    for split in named.keys() - {"train"}:
        by_split[split] = [entry for entry in named[split] if entry.split == split] or named[split]
    if hold_out is not None:
        by_split["train"], by_split["val"] = (
            _with_texts(by_split["train"], "train"),
            _with_texts(by_split["val"], "val"),
        )
        if not by_split["val"]:
            by_split["train"], by_split["val"] = _held_out(by_split["train"], hold_out)
        if not by_split["train"]:
            raise UserError("there is nothing to train on: that needs a training split, or two images with text")
        _refuse_overlap(by_split["train"], by_split["val"] + by_split["test"])
    return {split: [entry.sample for entry in entries] for split, entries in by_split.items() if entries}


def identity(splits: Splits) -> str:
    """What tells this data from any other, wherever its files lie."""
    digest = hashlib.sha256()
    for split in sorted(splits):
        for sample in splits[split]:
            digest.update(ascii((split, sample.key, sample.texts)).encode())
    return f"{len(splits['train']):,} training samples ({digest.hexdigest()[:8]})"


def _finder(root: Path, suffixes: frozenset[str]) -> Callable[[Any, str], tuple[Media, Path | None]]:
    if not root.exists():
        raise UserError(f"{root} does not exist")
    if root.is_file():
        return partial(_in_table, RegionTable(root))
    holds_features = next(walk([root], suffixes), None) is None
    folder = Folder(root, FEATURE_SUFFIXES if holds_features else suffixes)

    def find(key: Any, file: str) -> tuple[Media, Path]:
        try:
            path = folder.find(file)
        except BadSample:
            if not holds_features:
                raise
            path = folder.find(str(key))  # features are often named for the id
        return by_suffix(path), path

    return find


def _in_table(table: RegionTable, key: Any, file: str) -> tuple[Media, Path]:
    names = (key, coco_number(file), Path(file).stem, file)
    if (name := next((name for name in names if name is not None and name in table), None)) is None:
        raise BadSample(f"{table.path} has no line for it")
    return Deferred(partial(table.__getitem__, name)), table.path / str(name)


def _raise(message: str) -> Any:
    raise BadSample(message)


def _with_texts(entries: list[Entry], split: str) -> list[Entry]:
    if bare := [entry.sample.key for entry in entries if not entry.sample.texts]:
        log.warning("left %d images with no text out of the %s split: %s", len(bare), split, some(bare))
    return [entry for entry in entries if entry.sample.texts]


def _held_out(entries: list[Entry], share: float) -> tuple[list[Entry], list[Entry]]:
    """Chosen by name alone, so that every seed and every order of the file validates on the same images."""
    images = sorted(
        {str(entry.sample.key) for entry in entries}, key=lambda key: hashlib.sha256(ascii(key).encode()).digest()
    )
    # CIDEr needs a few images to mean anything, and thousands tell no more than one thousand.
    count = min(1000, max(round(share * len(images)), min(10, len(images) // 4), 1))
    chosen = set(images[:count])
    log.info("No validation data was named, so %d of the %d training images are held out", len(chosen), len(images))
    held = [str(entry.sample.key) in chosen for entry in entries]
    return [e for e, out in zip(entries, held, strict=True) if not out], [
        e for e, out in zip(entries, held, strict=True) if out
    ]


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
