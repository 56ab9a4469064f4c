"""CSV, TSV, JSON Lines and JSON lists as one kind of thing: rows under named columns."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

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
_ROWS_TO_SEARCH_FOR_HEADER = 20


@dataclass(frozen=True)
class Table:
    path: Path
    header: Sequence[str]
    rows: Sequence[tuple[int, Sequence[Any]]]  # a number for messages, and a cell for each column
    unit: str = "line"  # what those numbers count

    def columns(self, *names: str) -> list[int]:
        """The columns with the first of `names` that is there: one, or several such as `caption_1`, `caption_2`."""
        plain = [_plain(title) for title in self.header]
        name = next((name for name in names if name in plain), None)
        return [column for column, title in enumerate(plain) if title == name]

    def require(self, usual_name: str, names: Sequence[str]) -> list[int]:
        if columns := self.columns(*names):
            return columns
        raise UserError(f"{self.path}: no {usual_name} column among {some(self.header, 12)}; name one {usual_name!r}")

    def records(self) -> Iterator[tuple[int, str, Split | None, Sequence[Any]]]:
        """The number, file, split and cells of each row that names a file."""
        file_column, split_columns = self._file_column(), self.columns("split", "subset", "partition")
        nameless = []
        for number, cells in self.rows:
            if cells[file_column] in (None, ""):
                nameless.append(self.place(number))
                continue
            split = as_split(cells[split_columns[0]], f"{self.path}, {self.place(number)}") if split_columns else None
            yield number, as_file(cells[file_column]), split, cells
        report_skipped(self.path, "rows that name no file", nameless)

    def place(self, number: int) -> str:
        return f"{self.unit} {number}"

    def _file_column(self) -> int:
        """Of several likely columns, one that holds file names: `filepath` may be just their folder."""
        likeliest = self.require("file", FILE_COLUMNS)[0]
        candidates = [column for name in FILE_COLUMNS for column in self.columns(name)]
        named = (column for _, cells in self.rows[:1] for column in candidates if is_media(str(cells[column])))
        return next(named, likeliest)


def texts_in(cells: Sequence[Any], columns: Sequence[int]) -> tuple[str, ...]:
    return as_texts([unpack_list(cells[column]) for column in columns])


def is_media(name: str) -> bool:
    return suffix_of(name) in MEDIA_SUFFIXES


def json_table(path: Path, document: Any) -> Table:
    """The table in a list of objects, or in the one object that is a single line of JSON Lines."""
    records = document if isinstance(document, list) else [document]
    if not records or not all(isinstance(record, dict) for record in records):
        raise UserError(f'{path}: expected records such as {{"file": "a.jpg", ...}}, in a list or one a line')
    header = list({key: None for record in records for key in record})[:1000]  # more are data, not field names
    rows = [(number, [record.get(key) for key in header]) for number, record in enumerate(records, 1)]
    return Table(path, header, rows, unit="record")


def headed_table(path: Path, lines: Sequence[str], text_columns: Sequence[str]) -> Table | None:
    """The table under the first row that names a file column and one of `text_columns`, if there is such a row."""
    for delimiter in DELIMITERS:
        rows = split_rows(lines, delimiter)
        above = []
        for number, cells in islice(rows, _ROWS_TO_SEARCH_FOR_HEADER):
            names = {_plain(cell) for cell in cells if not is_media(cell)}
            if not names.isdisjoint(FILE_COLUMNS) and not names.isdisjoint(text_columns):
                report_skipped(path, "rows above the header", above)
                return fit_rows(path, cells, rows, lines, delimiter)
            above.append(f"line {number}")
    return None


def fit_rows(
    path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]], lines: Sequence[str], delimiter: str
) -> Table:
    """The table of the `rows` that fit `header`. A caption in the last column may hold the delimiter unquoted."""
    width = max(column for column, title in enumerate(header, 1) if title)
    ends_in_caption = _plain(header[width - 1]) in CAPTION_COLUMNS
    fitting, misfits = [], []
    for number, cells in rows:
        if (
            ends_in_caption
            and any(cells[width:])
            and (unsplit := _with_whole_tail(lines[number - 1], delimiter, width))
        ):
            cells = unsplit
        if len(cells) < 2 or any(cells[len(header) :]) or cells == header:
            misfits.append(f"line {number}")
        else:
            fitting.append((number, cells if len(cells) >= width else cells + [""] * (width - len(cells))))
    report_skipped(path, f"rows that do not fit the columns {', '.join(header[:width])}", misfits)
    return Table(path, header[:width], fitting)


def _with_whole_tail(line: str, delimiter: str, width: int) -> list[str] | None:
    """The line's cells with all the surplus in the last, unless quotes show that the surplus is meant."""
    cells = [cell.strip() for cell in line.split(delimiter, width - 1)]
    return None if len(cells) < width or any(cell.startswith('"') for cell in cells) else cells


def _plain(title: str) -> str:
    """`Image Path` is `imagepath`, and `caption_2` is `caption`."""
    return re.sub(r"[\W_]", "", title.lower()).rstrip("0123456789")
