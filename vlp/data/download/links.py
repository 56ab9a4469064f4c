"""Conceptual Captions' files: a caption and a link on each line, in either order, with a tab between."""

import re
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from vlp.errors import UserError

_LINK = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Link(NamedTuple):
    url: str  # empty for a line that has none
    caption: str


def read_links(path: Path) -> Iterator[Link]:
    """A link for each line that has text, from the first one with a URL. So a title or a header is passed over."""
    try:
        with path.open(encoding="utf-8-sig") as lines:
            yield from dropwhile(lambda link: not link.url, _parsed(lines))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; unpack it, or save it as UTF-8") from None


def _parsed(lines: Iterator[str]) -> Iterator[Link]:
    column = 0  # of the link. A caption may itself begin like one, so the last line's order has the first say.
    for line in filter(str.strip, lines):
        cells = _unquoted([cell.strip() for cell in line.split("\t", 2)[:2]])
        columns = [index for index in (column, 1 - column) if len(cells) == 2 and _LINK.match(cells[index])]
        if columns:
            column = columns[0]
        yield Link(cells[column], cells[1 - column]) if columns else Link("", line.strip())


def _unquoted(cells: list[str]) -> list[str]:
    """The official files have no quoting. A spreadsheet's shows in doubled quotes, or in a link that is quoted too."""
    quoted = [_QUOTED.fullmatch(cell) for cell in cells]
    return [
        found[1].replace('""', '"').strip() if found and (all(quoted) or '""' in found[1]) else cell
        for found, cell in zip(quoted, cells, strict=True)
    ]
