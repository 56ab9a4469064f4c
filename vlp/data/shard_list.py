"""Which shards a pattern names, and how many samples each holds."""

import glob
import hashlib
import json
import logging
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from braceexpand import braceexpand

from vlp.data.files import walk
from vlp.data.shard import Shard
from vlp.errors import UserError, some
from vlp.system import cache_folder, usable_cores, write_atomically

log = logging.getLogger(__name__)


class Counted(NamedTuple):
    path: Path
    samples: int


def list_shards(pattern: str) -> list[Counted]:
    """The shards of a brace pattern, a glob or a folder, or of several joined by `::`."""
    paths = _expand(pattern)
    listed = {folder: _folder_counts(folder) for folder in {path.parent for path in paths}}
    counts = {path: _published_count(path, listed[path.parent]) or _cached_count(path) for path in paths}
    if unknown := [path for path, count in counts.items() if not count]:
        log.info("Counting the samples in %d shards that have no count file", len(unknown))
        with ProcessPoolExecutor(min(len(unknown), usable_cores())) as pool:
            counts.update(zip(unknown, pool.map(_count, unknown), strict=True))
    if empty := [path for path, count in counts.items() if not count]:
        if len(empty) == len(paths):
            raise UserError(f"there are no samples in {some(empty)}; `vlp shard` writes shards")
        log.warning("These shards hold no samples: %s", some(empty))
    return [Counted(path, count) for path, count in counts.items() if count]


def _expand(pattern: str) -> list[Path]:
    try:
        names = [name for part in pattern.split("::") for name in braceexpand(part, escape=False)]
    except ValueError as error:
        raise UserError(f"the shard pattern {pattern} is wrong: {error}") from None
    matches = {name: _matches(Path(name).expanduser()) for name in names}
    if missing := [name for name, paths in matches.items() if not paths]:
        raise UserError(f"no shard is at {some(missing)}; check the path or the pattern")
    # A shard that is named twice is still read once a pass.
    return list({path.resolve(): path for paths in matches.values() for path in paths}.values())


def _matches(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    found = [path] if path.is_dir() else [Path(name) for name in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    return [shard for shard in walk(found, frozenset({".tar"})) if shard.suffix.lower() == ".tar"]


def _published_count(shard: Path, listed: dict[str, Any]) -> int | None:
    """The count that img2dataset or `vlp shard` left for this shard, else the one listed for its folder."""
    count = _read_json(shard.with_name(f"{shard.stem}_stats.json")).get("successes", listed.get(shard.name))
    if count is not None and not str(count).isdecimal():
        raise UserError(f"the count file beside {shard} gives {count!r} samples; mend or delete it")
    return int(count) if count else None


def _folder_counts(folder: Path) -> dict[str, Any]:
    """Counts by file name, from open_clip's `sizes.json` and timm's `_info.json`."""
    counts = _read_json(folder / "sizes.json")
    for split in _read_json(folder / "_info.json").get("splits", {}).values():
        counts.update(zip(split.get("filenames", ()), split.get("shard_lengths", ()), strict=False))
    return counts


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise UserError(f"the count file {path} is damaged; delete it, and the samples will be counted") from None


def _cache_entry(shard: Path) -> Path:
    status = shard.stat()
    identity = f"{shard.resolve()}:{status.st_size}:{status.st_mtime_ns}"
    return cache_folder() / "counts-1" / hashlib.sha256(identity.encode(errors="replace")).hexdigest()


def _cached_count(shard: Path) -> int | None:
    entry = _cache_entry(shard)
    return int(entry.read_text()) if entry.exists() else None


def _count(path: Path) -> int:
    shard = Shard(path)
    if shard.damage:
        raise UserError(f"cannot count the samples in {path}: {shard.damage}; fetch it again or leave it out")
    with suppress(OSError):  # with no place for a cache, the next run counts again
        write_atomically(_cache_entry(path), str(len(shard)).encode())
    return len(shard)
