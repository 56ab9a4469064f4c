"""No command writes over a file that it did not make.

Before it does any work, a command calls `claim` on each path that it will write. The claim holds if the path is free,
or if the file there is recognised as what that command writes. A file is recognised by its content, so it stays ours
when it is moved or copied, and a user's file is safe whatever its name.
"""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from vlp.errors import UserError
from vlp.system import write_atomically

Recogniser = Callable[[Path], bool]

_HEAD_BYTES = 1 << 16


def claim(path: Path, is_ours: Recogniser | None = None, flag: str = "--output", inputs: Iterable[Path] = ()) -> None:
    """Raise unless the file `path` can be written with no loss. With no `is_ours`, nothing may be there yet."""
    if _is_stream(path):
        return
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise UserError(f"{path} is an input of this command; choose another {flag}")
    if path.is_dir():
        raise UserError(f"{path} is a folder; give {flag} a path where a file can be written")
    if path.exists() and path.stat().st_size and not (is_ours and is_ours(path)):
        raise _foreign(path, flag)
    claim_folder(path.parent, flag=flag)


def claim_folder(folder: Path, patterns: Iterable[str] = (), flag: str = "--output") -> None:
    """Raise unless `folder` can be made or written in, and holds no file or folder that matches one of `patterns`."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise UserError(f"{nearest} is a file, where a folder is needed; choose another {flag}")
    for pattern in patterns:
        if found := min(folder.glob(pattern), default=None):
            raise _foreign(found, flag)
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"there is no permission to write in {nearest}; choose another {flag}")


def begins_with(pattern: bytes) -> Recogniser:
    """Return a recogniser of the files whose first bytes match the regular expression `pattern`."""

    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern, file.read(_HEAD_BYTES), re.DOTALL) is not None

    return matches


def write_output(path: Path, content: bytes) -> None:
    """Write a claimed file, whole or not at all. A link, a pipe or a device is written through and stays what it is."""
    if path.is_symlink() or _is_stream(path):
        path.write_bytes(content)
    else:
        write_atomically(path, content)


def _is_stream(path: Path) -> bool:
    return path.is_char_device() or path.is_fifo()


def _foreign(path: Path, flag: str) -> UserError:
    return UserError(
        f"{path.parent} already holds {path.name}, which this command did not write; move it, or choose another {flag}"
    )
