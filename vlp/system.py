"""What vlp asks of the operating system: cores, memory, a cache folder, and writes that survive a crash."""

import ctypes
import os
import platform
from pathlib import Path


def usable_cores() -> int:
    """The cores that this process may run on, which under Slurm are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Have glibc reuse freed memory. By default it returns each large tensor to the kernel and faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)


def cache_folder() -> Path:
    """Where things that can be computed again are kept. Data folders are often read-only."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "vlp"
    return Path(os.environ.get("VLP_CACHE") or default)


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash at any moment, `path` has its old content or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{platform.node()}.{os.getpid()}")
    try:
        partial.write_bytes(content)
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
