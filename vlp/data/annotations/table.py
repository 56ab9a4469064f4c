"""CSV, TSV, JSON Lines and JSON lists as one kind of thing: rows under named columns."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from vlp.data.annotations.delimited import DELIMITERS, split_rows
from vlp.data.annotations.fields import as_file, as_split, as_texts, unpack_list
from vlp.data.annotations.source import report_skipped
from vlp.data.files import MEDIA_SUFFIXES, suffix_of
from vlp.data.samples import Split
from vlp.errors import UserError, some

# Column names as `_plain` leaves them, the likeliest first.
_MEDIA = ("file", "image", "img", "photo", "picture", "video", "clip")
FILE_COLUMNS = (
    *(f"{kind}{part}" for part in ("path", "filename", "file", "name", "") for kind in (*_MEDIA, "") if kind or part),
    *(f"{kind}id" for kind in (*_MEDIA, "coco", "")),
)
CAPTION_COLUMNS = (
    *(f"{name}{plural}" for name in ("caption", "sentence", "description", "comment", "text") for plural in ("", "s")),
    *("captiontext", "imagecaption", "references", "title", "alttext", "alt", "txt", "raw"),
)
_FIRST_ROWS = 20  # where the header and examples of a column are looked for


class Row(NamedTuple):
    position: int  # among the table's rows, from 1
    place: str  # for messages, such as "line 12"
    file: str
    split: Split | None
    cells: Sequence[Any]

    def texts(self, columns: Sequence[int]) -> tuple[str, ...]:
        texts: tuple[str, ...] = ()
        for column in columns:
            texts += as_texts(unpack_list(self.cells[column]))
        return texts


@dataclass(frozen=True)
class Table:
    path: Path
    header: Sequence[str]
    body: Sequence[tuple[str, Sequence[Any]]]  # each row's place, and a cell for each column or none if it does not fit

    def columns(self, *names: str) -> list[int]:
        """The columns with the first of `names` that is there: one, or several such as `caption_1`, `caption_2`."""
        plain = [_plain(title) for title in self.header]
        name = next((name for name in names if name in plain), None)
        return [column for column, title in enumerate(plain) if title == name]

    def require(self, usual_name: str, names: Sequence[str]) -> list[int]:
        if columns := self.columns(*names):
            return columns
        raise UserError(f"{self.path}: no {usual_name} column among {some(self.header, 12)}; name one {usual_name!r}")

    def rows(self) -> Iterator[Row]:
        """The rows that name a file. The others are named in the log."""
        file_column, split_columns = self._file_column(), self.columns("split", "subset", "partition")
        misfits, nameless = [], []
        for position, (place, cells) in enumerate(self.body, 1):
            if not cells:
                misfits.append(place)
            elif cells[file_column] in (None, ""):
                nameless.append(place)
            else:
                split = as_split(cells[split_columns[0]], f"{self.path}, {place}") if split_columns else None
                yield Row(position, place, as_file(cells[file_column]), split, cells)
        report_skipped(self.path, f"rows that do not fit the columns {', '.join(self.header)}", misfits)
        report_skipped(self.path, "rows that name no file", nameless)

    def _file_column(self) -> int:
        """Of several likely columns, one that holds file names: `filepath` may be just their folder."""
        likeliest = self.require("file", FILE_COLUMNS)[0]
        candidates = [column for name in FILE_COLUMNS for column in self.columns(name)]
        first_rows = [cells for _, cells in self.body[:_FIRST_ROWS] if cells]
        named = (column for column in candidates for cells in first_rows if is_media(str(cells[column])))
        return next(named, likeliest)


def names_column(cells: Sequence[str], names: Sequence[str]) -> bool:
    return any(_plain(cell) in names for cell in cells)


def is_media(name: str) -> bool:
    return suffix_of(name) in MEDIA_SUFFIXES


def json_table(path: Path, document: Any) -> Table:
    """The table in a list of objects, or in the one object that is a single line of JSON Lines."""
    records = document if isinstance(document, list) else [document]
    if not records or not all(isinstance(record, dict) for record in records):
        raise UserError(f'{path}: expected records such as {{"file": "a.jpg", ...}}, in a list or one a line')
    header = list({key: None for record in records for key in record})[:1000]  # more are data, not field names
    body = [(f"record {number}", [record.get(key) for key in header]) for number, record in enumerate(records, 1)]
    return Table(path, header, body)


def headed_table(path: Path, lines: Sequence[str], text_columns: Sequence[str]) -> Table | None:
    """The table under the first row that names a file column and one of `text_columns`, if there is such a row."""
    for delimiter in DELIMITERS:
        rows = split_rows(lines, delimiter)
        above: list[str] = []
        for number, cells in islice(rows, _FIRST_ROWS):
            if names_column(cells, FILE_COLUMNS) and names_column(cells, text_columns):
                report_skipped(path, "rows above the header", above)
                return fit_rows(path, cells, rows, lines, delimiter)
            above.append(f"line {number}")
    return None


def fit_rows(
    path: Path, header: list[str], rows: Iterable[tuple[int, list[str]]], lines: Sequence[str], delimiter: str
) -> Table:
    """The table of `rows` under `header`. A caption in the last column may hold the delimiter unquoted."""
    width = max(column for column, title in enumerate(header, 1) if title)
    ends_in_caption = _plain(header[width - 1]) in CAPTION_COLUMNS
    body = []
    for number, cells in rows:
        if ends_in_caption and any(cells[len(header) :]):
            cells = _with_whole_tail(lines[number - 1], delimiter, width) or cells
        fits = len(cells) > 1 and not any(cells[width:]) and cells != header
        body.append((f"line {number}", (*cells, *[""] * (width - len(cells))) if fits else ()))
    return Table(path, header[:width], body)


def _with_whole_tail(line: str, delimiter: str, width: int) -> list[str] | None:
    """The line's cells with all the surplus in the last, unless quotes show that the surplus is meant."""
    cells = [cell.strip() for cell in line.split(delimiter, width - 1)]
    return None if len(cells) < width or any(cell.startswith('"') for cell in cells) else cells


def _plain(title: str) -> str:
    """`Image Path` is `imagepath`, and `caption_2` is `caption`."""
    return re.sub(r"[\W_]", "", title.lower()).rstrip("0123456789")
