"""A node's processes share temporary files. One of them writes a file, and it lasts while any has it open."""

import atexit
import fcntl
import hashlib
import os
import stat
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from vlp.errors import UserError

_open_files: weakref.WeakSet["SharedFile"] = weakref.WeakSet()
_next_sweep = 0.0


class SharedFile:
    """This is the file for an `identity`, which the first process to need it fills by calling `write`.

    Readers hold a shared lock, which is released however they end. The owner's execute bit marks a complete file.
    """

    def __init__(self, identity: str, write: Callable[[BinaryIO], None]) -> None:
        folder = _folder()
        _sweep_now_and_then(folder)
        path = folder / hashlib.sha256(identity.encode(errors="replace")).hexdigest()
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self.close = weakref.finalize(self, os.close, self._descriptor)
        _open_files.add(self)
        while not self._is_whole():
            self._write_unless_another_does(write)

    def fileno(self) -> int:
        return self._descriptor

    def read(self) -> bytes:
        return os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)

    def _is_whole(self) -> bool:
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)  # This waits for a writer.
        return bool(os.fstat(self._descriptor).st_mode & stat.S_IXUSR)

    def _write_unless_another_does(self, write: Callable[[BinaryIO], None]) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            time.sleep(0.005)
            return
        try:
            with open(self._descriptor, "r+b", closefd=False) as file:
                file.truncate(0)
                write(file)
            os.fchmod(self._descriptor, 0o700)
        except BaseException:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # Otherwise a forked worker would keep it locked.
            raise


def _folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"vlp-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user; set TMPDIR to a folder of your own")
    return folder


def _sweep_now_and_then(folder: Path) -> None:
    """Sweep the folder, unless that would make sweeping take more than 2% of the time."""
    global _next_sweep
    if time.monotonic() >= _next_sweep:
        began = time.monotonic()
        _sweep(folder)
        _next_sweep = began + 50 * (time.monotonic() - began)


def _sweep(folder: Path) -> None:
    """Remove what nobody has open. If a race takes a file that is about to be used, that user merely has it alone."""
    for path in folder.iterdir():
        with suppress(OSError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


@atexit.register
def _clean_up() -> None:
    for file in list(_open_files):
        file.close()
    with suppress(OSError, UserError):
        _sweep(_folder())
