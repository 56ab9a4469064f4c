"""The mark on a folder into which `vlp shard` has moved only some of its shards."""

from collections.abc import Iterable
from pathlib import Path

from vlp.errors import UserError

MOVING = ".unfinished"  # This file lists the names that are being moved in, and is removed after the last of them.
STAGING_PREFIX = ".unfinished-"  # Shards are written in a folder whose name begins so.


def refuse_unfinished(shards: Iterable[Path]) -> None:
    """Raise if any of `shards` belongs to a set that is not whole."""
    for folder in dict.fromkeys(shard.parent for shard in shards):
        if unfinished_files(folder):
            raise UserError(
                f"{folder} holds only some of its shards, since `vlp shard` has not finished there; "
                "wait for it, or run the same `vlp shard` command again"
            )


def unfinished_files(folder: Path) -> list[Path]:
    """Return the files of a set whose move into `folder` is not complete, whether or not each has arrived."""
    if (folder / MOVING).is_file():
        return [folder / Path(name).name for name in (folder / MOVING).read_text().split()]
    return _left_by_version_0_1(folder)


def _left_by_version_0_1(folder: Path) -> list[Path]:
    """Version 0.1 wrote no list. It moved shard 0 last, so that shard is still staged if the move was cut short."""
    if (folder / "00000.tar").exists() or not any(folder.glob(f"{STAGING_PREFIX}*/00000.part")):
        return []
    counts = sorted(folder.glob("[0-9]" * 5 + "_stats.json"))
    return [*(file.with_name(file.name.replace("_stats.json", ".tar")) for file in counts), *counts]
