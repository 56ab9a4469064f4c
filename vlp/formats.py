"""The one check of a stored file's format version."""

from collections.abc import Mapping
from typing import Any

from vlp.errors import UserError


def format_version(record: Mapping[str, Any], newest: int, source: object) -> int:
    """Return the version that a stored record states, or refuse one that is newer than `newest`."""
    version = record["format_version"]
    if version > newest:
        raise UserError(f"{source} was written by a newer vlp (format {version}); upgrade vlp")
    return version
