"""This file reads what an earlier download left: which shards are complete, and which links deserve another try."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vlp.data.download.client import SUCCESS, may_work_later
from vlp.data.shards.tar import members
from vlp.data.shards.unfinished import NUMBERED, refuse_unfinished
from vlp.data.shards.writer import ShardWriter, claim_count_files, stats_file
from vlp.errors import UserError
from vlp.outputs import begins_with, claim

RETRY_KEYS = "retry_keys"  # A count file lists under this name the links that may yet give an image.

_is_our_partial_shard = begins_with(rb"\d{9}\.jpg\0|\0{512}")


def claim_download_folder(output: Path) -> None:
    """Raise if a download would replace a file in `output` that is not its own."""
    refuse_unfinished([output / "00000.tar"])
    claim_count_files(output)
    for partial in output.glob(f"{NUMBERED}.part"):
        claim(partial, _is_our_partial_shard)


def read_stats(tar: Path, digest: str) -> dict[str, Any]:
    """Return the count file of a shard, which must have been made from the links that have this digest."""
    try:
        stats = json.loads(stats_file(tar).read_bytes())
    except (FileNotFoundError, ValueError):
        stats = {}
    if stats.get("links_digest") == digest:
        return stats
    causes = "from other links or columns, or with another --max_side or --samples_per_shard"
    if "links_digest" in stats and RETRY_KEYS not in stats:
        causes += " (vlp 0.1 wrote it, and took the first two columns whatever the header said)"
    raise UserError(f"{tar} was made {causes}; give the same ones to go on, or choose another --output")


def is_settled(stats: dict[str, Any]) -> bool:
    """Return whether a shard has an image, and no link that may yet give one."""
    return bool(stats["successes"]) and not any(map(may_work_later, stats["status_dict"]))


def left_to_try(tar: Path, stats: dict[str, Any], keys: Iterable[int]) -> tuple[set[int], Counter[str]]:
    """Return which of a shard's `keys` to fetch again, and the outcomes of all the others."""
    stored = _spans(tar).keys()
    outcomes = Counter({SUCCESS: len(stored)})
    if stats["successes"] and RETRY_KEYS in stats:  # Version 0.1 kept no list, so all of its dead links are tried.
        keys = stats[RETRY_KEYS]
        dead = {reason: count for reason, count in stats["status_dict"].items() if reason != SUCCESS}
        outcomes.update({reason: count for reason, count in dead.items() if not may_work_later(reason)})
    return set(keys) - stored, +outcomes


def copy_samples(tar: Path, writer: ShardWriter) -> None:
    with tar.open("rb") as file:
        for key, spans in _spans(tar).items():
            writer.add_members(key, {suffix: os.pread(file.fileno(), size, start) for suffix, start, size in spans})


def _spans(tar: Path) -> dict[int, list[tuple[str, int, int]]]:
    """Return the suffix, offset and size of each sample's members, by key."""
    spans = defaultdict(list)
    damage: list[str] = []
    with tar.open("rb") as file:
        for name, start, size in members(file.fileno(), damage):
            key, _, suffix = name.decode().partition(".")
            spans[int(key)].append((suffix, start, size))
    if damage:
        raise UserError(f"{tar}: {damage[0]}; delete it, and the same command fetches it again")
    return spans
