"""The photographs that Flickr30k Entities is about."""

from pathlib import Path

from vlp.data.annotations.entities import read_entities
from vlp.data.annotations.headerless import flickr_splits
from vlp.data.annotations.source import read_lines, report_skipped
from vlp.data.entries import Entry, located
from vlp.data.files import IMAGE_SUFFIXES, stem_of, suffixes_under, walk
from vlp.data.rules import CURRENT_RULES


def entity_entries(entities: Path, images: Path, names: Path | None = None, rules: int = CURRENT_RULES) -> list[Entry]:
    """All, or those that the file `names` lists. Flickr's split lists count if they lie in or beside `entities`."""
    captions = read_entities(entities, {_photo(name) for name in read_lines(names)} if names else None, rules)
    listed = (flickr_splits(entities) if entities.is_dir() else {}) or flickr_splits(entities.parent)
    splits = {_photo(name): split for name, split in listed.items()}
    if not names and splits.keys() & captions.keys():
        report_skipped(entities, "images that are in no split", [name for name in captions if name not in splits])
        captions = {name: own for name, own in captions.items() if name in splits}
    suffixes = suffixes_under(rules, IMAGE_SUFFIXES)
    files = {_photo(file.name): file.name for file in walk([images], suffixes)} if images.is_dir() else {}
    records = [(name, files.get(name, name), own, splits.get(name)) for name, own in captions.items()]
    return located(records, images, suffixes, rules)


def _photo(name: str) -> str:
    """Flickr8k's `1056338697_4f7d7ce270.jpg` is Flickr30k's `1056338697.jpg`."""
    number, _, secret = (stem := stem_of(name)).partition("_")
    return number if number.isdecimal() and len(secret) == 10 else stem
