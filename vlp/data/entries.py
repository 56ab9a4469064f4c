"""Finding the image, clip or stored features that each annotation is about."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from vlp.data.features import Features, RegionTable, with_flow
from vlp.data.files import FEATURE_SUFFIXES, Folder, coco_number, suffixes_under, walk
from vlp.data.media import Deferred, Media, by_suffix, present
from vlp.data.rules import CURRENT_RULES
from vlp.data.samples import Split
from vlp.data.shard import Shard
from vlp.data.shard_list import list_shards
from vlp.data.source import Sample
from vlp.errors import BadSample, UserError
from vlp.system import allow_many_open_files

log = logging.getLogger(__name__)


class Entry(NamedTuple):
    """A sample, with what is needed to put it in a split."""

    sample: Sample
    split: Split | None
    path: Path | None  # tells one image from another
    missing: str | None = None  # why it has no path


def located(
    records: Iterable[tuple[Any, str, tuple[Any, ...], Split | None]],
    root: Path,
    suffixes: Iterable[str],
    rules: int = CURRENT_RULES,
) -> list[Entry]:
    """Find the media of each (id, file, texts, split) in a folder of media or of features, or in a table of regions."""
    find = _finder(root, suffixes_under(rules, suffixes), rules)
    entries = []
    for key, file, texts, split in records:
        try:
            media, path = find(key, file)
            entries.append(Entry(Sample(key, media, texts), split, path))
        except BadSample as fault:  # it keeps its slot, so the order of the rest does not depend on it
            entries.append(Entry(Sample(key, Deferred(partial(_raise, str(fault))), texts), split, None, str(fault)))
    return entries


def with_flow_from(root: Path, entries: list[Entry], rules: int = CURRENT_RULES) -> list[Entry]:
    """Each clip's stored features, with those of the same name in `root` beside them."""

    def both(first: Media, second: Media) -> Features:
        frames, flow = present(first), present(second)
        if not (isinstance(frames, Features) and isinstance(flow, Features)):
            raise UserError("--data.flow is a folder of stored features, and so must --data.videos be")
        return with_flow(frames, flow.values)

    records = [(one.sample.key, one.path.name if one.path else "", (), None) for one in entries]
    return [
        one._replace(
            sample=one.sample._replace(media=Deferred(partial(both, one.sample.media, flow.sample.media))),
            missing=one.missing or flow.missing,
        )
        for one, flow in zip(entries, located(records, root, (), rules), strict=True)
    ]


def in_shards(pattern: str) -> list[Entry]:
    """Every sample's captions are read now, and its media when it is needed."""
    entries = []
    allow_many_open_files()
    for location, count in list_shards(pattern):
        shard, folder = Shard(location), str(location).rpartition(location.name)[0]
        for number in range(max(count, len(shard))):
            try:
                sample = shard.read(number)
                key = sample.key.removeprefix(folder)  # so that shards may move
                entries.append(Entry(sample._replace(key=key), None, Path(str(location), key)))
            except BadSample as fault:
                log.warning("left out %s", fault)
    return entries


def _finder(root: Path, suffixes: frozenset[str], rules: int) -> Callable[[Any, str], tuple[Media, Path | None]]:
    if not root.exists():
        raise UserError(f"{root} does not exist")
    if root.is_file():
        return partial(_in_table, RegionTable(root))
    holds_features = next(walk([root], suffixes), None) is None
    folder = Folder(root, FEATURE_SUFFIXES if holds_features else suffixes, rules)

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
