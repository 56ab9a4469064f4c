"""A table of links has a caption and a link on each line, with tabs between the columns.

A header says which columns they are. With none, as in Conceptual Captions, they are the first two, in either order.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from vlp.data.annotations.columns import CAPTION_COLUMNS, named_columns, plain_name, usual_columns
from vlp.errors import UserError, some

log = logging.getLogger(__name__)

_LINK = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_LINK_TITLE = re.compile(r"(image|img|photo|picture|content|download)?(url|uri|link|src)s?")
_ID_TITLE = re.compile(r".*(id|key|index|hash)")


class Link(NamedTuple):
    url: str  # It is empty for a line that has none.
    caption: str


@dataclass(frozen=True)
class LinkTable:
    """Iterating reads the file anew. It gives a link for each line that has text, from the first one with a URL."""

    path: Path
    url_column: int
    caption_column: int

    def __iter__(self) -> Iterator[Link]:
        return dropwhile(lambda link: not link.url, self._every_line())

    def _every_line(self) -> Iterator[Link]:
        columns = [self.url_column, self.caption_column]
        for line in _lines(self.path):
            cells = line.split("\t")
            pair = _unquoted([cells[column].strip() for column in columns if column < len(cells)])
            if len(pair) < 2 or not any(map(_LINK.match, pair)):
                yield Link("", line.strip())
            elif _LINK.match(pair[0]):  # A caption may itself begin like a link, so the last order is tried first.
                yield Link(*pair)
            else:
                columns.reverse()
                yield Link(*reversed(pair))


def read_links(path: Path, url_column: str | None = None, caption_column: str | None = None) -> LinkTable:
    """Return the table in `path`. A column may be given by its title, or by its number from 1."""
    header, first_row = _header_and_first_row(path)
    titles = header or [str(number) for number in range(1, len(first_row) + 1)]
    url = _named(path, titles, url_column, "--url_column") if url_column else _url_column(path, header, first_row)
    if caption_column:
        caption = _named(path, titles, caption_column, "--caption_column")
    else:
        caption = _caption_in_header(path, header, url) if header else _caption_by_place(path, first_row, url)
    if len(titles) > 2:
        log.info("%s: the links are in column %s, and the captions in column %s", path, titles[url], titles[caption])
    return LinkTable(path, url, caption)


def _header_and_first_row(path: Path) -> tuple[list[str], list[str]]:
    """Return the header, which is empty if there is none, and the first row that has a link."""
    header: list[str] = []
    for line in _lines(path):
        cells = [cell.strip().strip('"').strip() for cell in line.split("\t")]
        if len(cells) > 1 and any(map(_LINK.match, cells)):
            return header, cells
        if len(cells) > 1 and any(map(_is_usual_title, cells)):
            header = cells
    raise UserError(f"{path} has no links; each line needs a caption and a URL, with a tab between them")


def _is_usual_title(cell: str) -> bool:
    return bool(_LINK_TITLE.fullmatch(plain_name(cell))) or plain_name(cell) in CAPTION_COLUMNS


def _named(path: Path, titles: list[str], name: str, flag: str) -> int:
    if len(columns := named_columns(titles, name)) == 1:
        return columns[0]
    if name.isdecimal() and 1 <= int(name) <= len(titles):
        return int(name) - 1
    raise UserError(f"{path} has no column {name!r}; give {flag} one of {some(titles, 20)}")


def _url_column(path: Path, header: list[str], first_row: list[str]) -> int:
    cells = first_row[: len(header) or None]
    with_links = [column for column, cell in enumerate(cells) if _LINK.match(cell)]
    if not header:
        return with_links[0]
    titled = [column for column, title in enumerate(header) if _LINK_TITLE.fullmatch(plain_name(title))]
    return _only(path, header, titled or with_links, "link", "--url_column")


def _caption_in_header(path: Path, header: list[str], url: int) -> int:
    others = [column for column in range(len(header)) if column != url]
    titled = [column for column in others if plain_name(header[column]) in CAPTION_COLUMNS]
    untitled = [column for column in others if not _ID_TITLE.fullmatch(plain_name(header[column]))]
    return _only(path, header, usual_columns(header, ["caption"]) or titled or untitled, "caption", "--caption_column")


def _caption_by_place(path: Path, first_row: list[str], url: int) -> int:
    if url > 1 or (len(first_row) > 2 and first_row[1 - url].isdecimal()):
        raise UserError(
            f"{path} has {len(first_row)} columns and no header; give --caption_column the caption's number"
        )
    return 1 - url


def _only(path: Path, header: list[str], candidates: list[int], what: str, flag: str) -> int:
    if len(candidates) != 1:
        titles = some([header[column] for column in candidates] or header, 20)
        raise UserError(f"{path}: it is unclear which column holds the {what}; give {flag} one of {titles}")
    return candidates[0]


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            yield from filter(str.strip, lines)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; unpack it, or save it as UTF-8") from None


def _unquoted(cells: list[str]) -> list[str]:
    """The official files have no quoting. A spreadsheet's shows in doubled quotes, or in a link that is quoted too."""
    quoted = [_QUOTED.fullmatch(cell) for cell in cells]
    return [
        found[1].replace('""', '"').strip() if found and (all(quoted) or '""' in found[1]) else cell
        for found, cell in zip(quoted, cells, strict=True)
    ]
