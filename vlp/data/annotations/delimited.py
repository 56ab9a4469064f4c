"""Splitting CSV and TSV text into cells, whether or not its writer knew about quoting."""

import csv
import re
from collections.abc import Iterator, Sequence

from vlp.data.files import MEDIA_SUFFIXES

DELIMITERS = "\t,;|"

_ENDS_FILE_NAME = re.compile(rf"({'|'.join(map(re.escape, MEDIA_SUFFIXES))})[{DELIMITERS}\n]", re.IGNORECASE)


def split_rows(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that is not empty.

    Spreadsheets quote cells, but most TSV files do not, and there `"` is a character like any other. So quotes count
    as quoting only in a row where they are well formed and enclose no other row.
    """
    opens_quote = re.compile(rf'(^|[{delimiter}]) *"')
    start = 0
    while start < len(lines):
        line = lines[start]
        quoted = _quoted_row(lines, start, delimiter) if '"' in line and opens_quote.search(line) else None
        cells, length = quoted or (line.split(delimiter), 1)
        cells = list(map(str.strip, cells))
        if any(cells):
            yield start + 1, cells
        start += length


def _quoted_row(lines: Sequence[str], start: int, delimiter: str) -> tuple[list[str], int] | None:
    """Return the cells of the row at `start` and its length in lines, or None if its quotes are only text."""
    onwards = (lines[index] + "\n" for index in range(start, len(lines)))
    reader = csv.reader(onwards, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        cells = next(reader)
    except csv.Error:
        return None
    return None if any(_holds_rows(cell, delimiter) for cell in cells) else (cells, reader.line_num)


def _holds_rows(cell: str, delimiter: str) -> bool:
    """Return whether a cell has swallowed other rows. A long caption may hold commas, but no tabs or file names."""
    return "\n" in cell and delimiter in cell and (delimiter == "\t" or bool(_ENDS_FILE_NAME.search(cell)))
