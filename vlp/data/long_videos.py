"""The long videos that annotations name. Data sets of web videos always lack some, so those are skipped and counted."""

from collections.abc import Collection
from pathlib import Path

from vlp.data.annotations.source import report_skipped
from vlp.data.entries import Entry, located
from vlp.data.files import VIDEO_SUFFIXES
from vlp.errors import BadSample, UserError
from vlp.system import in_parallel


def readable_videos(names: Collection[str], root: Path, rules: int) -> dict[str, Entry]:
    """Return the videos that are there and can be opened. ActivityNet's files may or may not have its ids' `v_`."""
    spellings = [(name, file, (), None) for name in names for file in dict.fromkeys((name.removeprefix("v_"), name))]
    found = {entry.sample.key: entry for entry in located(spellings, root, VIDEO_SUFFIXES, rules) if not entry.missing}
    report_skipped(root, "videos that are missing", [name for name in names if name not in found])
    durations = in_parallel(lambda entry: getattr(entry.sample.media, "duration", None), found.values())
    faults = {name: one for name, one in zip(found, durations, strict=True) if isinstance(one, BadSample)}
    report_skipped(root, "videos that cannot be read", [f"{name} ({fault})" for name, fault in faults.items()])
    if len(faults) == len(found):
        raise UserError(
            f"none of the {len(names):,} videos can be read from {root}; point --data.videos at their folder"
        )
    return {name: entry for name, entry in found.items() if name not in faults}
