"""The one caption reader: it recognises the format, then merges the rows of each image."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from vlp.data.annotations.documents import read_benchmark
from vlp.data.annotations.fields import as_id, with_style
from vlp.data.annotations.folders import MVAD_FILE, read_folder, read_mvad
from vlp.data.annotations.headerless import headerless_table, with_companion_files
from vlp.data.annotations.source import (
    expecting,
    is_json,
    parse_json,
    read_annotations,
    report_skipped,
    without_garbage_collection,
)
from vlp.data.annotations.table import CAPTION_COLUMNS, Table, headed_table, json_table
from vlp.data.samples import Captioned, Split
from vlp.errors import UserError


@without_garbage_collection()
def read_captions(path: Path) -> list[Captioned]:
    """Each image or clip of an annotation file or a folder once, in the order of the source.

    Either every sample has a split or none has: what a source with splits assigns to none is named and left out.
    """
    samples = _merge(path, _read_rows(path))
    if not samples:
        raise UserError(f"{path} lists no images or clips")
    if any(sample.split for sample in samples):
        report_skipped(path, "files that are in no split", [sample.file for sample in samples if not sample.split])
        return [sample for sample in samples if sample.split]
    return samples


def _read_rows(path: Path) -> list[Captioned]:
    if path.is_dir():
        return read_folder(path)
    text = read_annotations(path)
    if re.fullmatch(MVAD_FILE, path.name, re.IGNORECASE):
        return read_mvad(path.parent)
    if is_json(path, text):
        document = parse_json(path, text)
        samples = read_benchmark(path, document)
        return _from_table(json_table(path, document)) if samples is None else samples
    lines = text.split("\n")
    if table := headed_table(path, lines, CAPTION_COLUMNS):
        return _from_table(table)
    if table := headerless_table(path, lines):
        return with_companion_files(path, _from_table(table))
    start = text.lstrip().partition("\n")[0][:60]
    raise UserError(f"{path}: found no file and caption columns in {start!r}; begin with a header such as file,caption")


def _from_table(table: Table) -> list[Captioned]:
    columns, styles = table.require("caption", CAPTION_COLUMNS), table.columns("style", "sentiment")
    captions: dict[tuple[str, Split | None], list[str]] = defaultdict(list)
    blank = []
    with expecting("a table of files and captions", table.path):
        for row in table.rows():
            texts = with_style(row.texts(columns), row.cells[styles[0]] if styles else None)
            captions[row.file, row.split] += texts
            if not texts:
                blank.append(row.place)
    report_skipped(table.path, "blank captions", blank)
    return [Captioned(as_id(file), file, tuple(texts), split) for (file, split), texts in captions.items()]


def _merge(path: Path, rows: Iterable[Captioned]) -> list[Captioned]:
    groups: dict[int | str, list[Captioned]] = {}
    for row in rows:
        groups.setdefault(row.id, []).append(row)
    return [group[0] if len(group) == 1 else _merge_one(path, group) for group in groups.values()]


def _merge_one(path: Path, rows: list[Captioned]) -> Captioned:
    first = rows[0]
    if other := next((row.file for row in rows if row.file != first.file), None):
        raise UserError(f"{path}: {first.file} and {other} both have the id {first.id}; give each its own")
    splits = {row.split for row in rows if row.split}
    if len(splits) > 1:
        raise UserError(f"{path}: {first.file} is in {' and '.join(sorted(splits))}; keep it in one split")
    captions = tuple(caption for row in rows for caption in row.captions)
    return Captioned(first.id, first.file, captions, splits.pop() if splits else None)
