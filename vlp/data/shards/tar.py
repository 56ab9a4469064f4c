"""This file lists a tar file's members from its headers alone.

`tarfile`, and `webdataset` on top of it, take a damaged header or a cut-off file for the end of the archive, and spend
about as long on a sample's headers as a JPEG decoder does on its pixels. This walk does neither.
"""

import os
import re
from collections.abc import Iterator
from zlib import adler32

BLOCK = 512
_END = bytes(BLOCK)
_MAX_NAME_RECORD = _SCAN = 1 << 20
_PAX_PATH = re.compile(rb"(?:^|\n)\d+ path=([^\n]*)\n")
_MAGIC_AT = 257


def members(descriptor: int, damage: list[str]) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name, offset and size of each regular file in a ustar, PAX or GNU archive.

    What is wrong with the archive is added to `damage`. After a damaged header, the walk goes on at the next sound one.
    """
    length = os.fstat(descriptor).st_size
    offset, long_name = 0, b""
    while offset + BLOCK <= length:
        header, start = os.pread(descriptor, BLOCK, offset), offset + BLOCK
        if (size := _checked_size(header)) < 0:
            if header == _END and not os.pread(descriptor, _SCAN, offset).strip(b"\0"):
                return
            following = _next_header(descriptor, start, length)
            is_tar = offset or following
            damage.append(f"it has a damaged header at byte {offset:,}" if is_tar else "it is not an uncompressed tar")
            if not following:
                return
            offset, long_name = following, b""
            continue
        if start + size > length:
            break
        if (kind := header[156:157]) in b"xL":  # This record holds the next member's long name.
            long_name = _long_name(kind, os.pread(descriptor, min(size, _MAX_NAME_RECORD), start))
        else:
            if kind in b"0\0":
                yield long_name or _short_name(header), start, size
            long_name = b""
        offset = start + (size + BLOCK - 1) // BLOCK * BLOCK
    if length:
        damage.append(f"it is cut off at byte {length:,}")


def _checked_size(header: bytes) -> int:
    """Return the size of the member that a header describes, or -1 if the header is damaged."""
    try:
        checksum = int(header[148:156].strip(b"\0 "), 8)
        size = int(header[124:136].strip(b"\0 ") or b"0", 8)
    except ValueError:
        return -1
    # The checksum is the sum of the bytes, with its own field as eight spaces. Adler's low half is a quick such sum.
    total = (adler32(header, 0) & 0xFFFF) - (adler32(header[148:156], 0) & 0xFFFF) + 8 * 32
    return -1 if (total - checksum) % 65521 else size


def _next_header(descriptor: int, first: int, length: int) -> int | None:
    """Return the offset of the first sound header from `first` on, if there is one."""
    for base in range(first, length, _SCAN):
        stretch = os.pread(descriptor, _SCAN, base)
        for found in re.finditer(b"ustar", stretch):
            at = found.start() - _MAGIC_AT
            if at % BLOCK == 0 and _checked_size(stretch[at : at + BLOCK]) >= 0:
                return base + at
    return None


def _short_name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header.startswith(b"ustar\0", _MAGIC_AT):
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _long_name(kind: bytes, record: bytes) -> bytes:
    if kind == b"L":
        return record.partition(b"\0")[0]
    return found[1] if b" path=" in record and (found := _PAX_PATH.search(record)) else b""
