"""The long videos that annotations name. Data sets of web videos always lack some, so those are skipped and counted."""

from collections.abc import Collection
from pathlib import Path

from vlp.data.annotations.source import report_skipped
from vlp.data.entries import Entry, located
from vlp.data.files import VIDEO_SUFFIXES
from vlp.data.names import video_stems
from vlp.errors import BadSample, UserError
from vlp.system import in_parallel


def readable_videos(names: Collection[str], root: Path, rules: int) -> dict[str, Entry]:
    """Return, by name, the entries of the videos that are under `root` and can be opened."""
    records = [(name, stem, (), None) for name in names for stem in video_stems(name)]
    found = {entry.sample.key: entry for entry in located(records, root, VIDEO_SUFFIXES, rules) if not entry.missing}
    report_skipped(root, "videos that are missing", [name for name in names if name not in found])
    # Asking for a video's duration opens it. Stored features have none.
    outcomes = in_parallel(lambda entry: getattr(entry.sample.media, "duration", None), found.values())
    faults = {name: outcome for name, outcome in zip(found, outcomes, strict=True) if isinstance(outcome, BadSample)}
    report_skipped(root, "videos that cannot be read", [f"{name} ({fault})" for name, fault in faults.items()])
    if len(faults) == len(found):
        raise UserError(
            f"none of the {len(names):,} videos can be read from {root}; point --data.videos at their folder"
        )
    return {name: entry for name, entry in found.items() if name not in faults}
