"""The table of contents of a tar file, read from its headers alone.

`tarfile`, and `webdataset` on top of it, take a damaged header or a cut-off file for the end of the archive, and spend
about as long on a sample's headers as a JPEG decoder does on its pixels. This walk does neither.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

BLOCK = 512
_END = bytes(BLOCK)
_MAX_NAME_RECORD = 1 << 20
_PAX_PATH = re.compile(rb"(?:^|\n)\d+ path=([^\n]*)\n")


class Member(NamedTuple):
    name: str
    offset: int  # of the content
    size: int


class DamagedTar(Exception):
    """The archive cannot be read past the members that were already given."""


def members(path: Path) -> Iterator[Member]:
    """The regular files in a ustar, PAX or GNU archive."""
    with path.open("rb", buffering=0) as file:
        descriptor, length = file.fileno(), path.stat().st_size
        offset, long_name = 0, b""
        while (header := os.pread(descriptor, BLOCK, offset)) != _END:
            start, kind = offset + BLOCK, header[156:157]
            if start > length or start + (size := _checked_size(header, offset)) > length:
                raise DamagedTar(f"it is cut off at byte {length:,}")
            if kind in b"xL":  # a record that renames the next member
                long_name = _long_name(kind, os.pread(descriptor, min(size, _MAX_NAME_RECORD), start))
            else:
                if kind in b"0\0":
                    yield Member((long_name or _short_name(header)).decode(errors="replace"), start, size)
                long_name = b""
            offset = start + -(-size // BLOCK) * BLOCK
        if os.pread(descriptor, 1 << 20, offset).strip(b"\0"):
            raise DamagedTar(f"it has data after an empty header at byte {offset:,}")


def read_span(path: Path, offset: int, size: int) -> bytes:
    """No file stays open, since a reader may be in thousands of shards at once."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


def _checked_size(header: bytes, offset: int) -> int:
    try:
        stated, size = (int(field.strip(b"\0 ") or b"0", 8) for field in (header[148:156], header[124:136]))
    except ValueError:
        stated = size = -1
    # The checksum is taken with its own field as eight spaces.
    if size < 0 or stated != sum(header.translate(None, b"\0")) - sum(header[148:156]) + 8 * ord(" "):
        raise DamagedTar(f"it has a damaged header at byte {offset:,}" if offset else "it is not an uncompressed tar")
    return size


def _short_name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _long_name(kind: bytes, record: bytes) -> bytes:
    if kind == b"L":
        return record.partition(b"\0")[0]
    return found[1] if (found := _PAX_PATH.search(record)) else b""
