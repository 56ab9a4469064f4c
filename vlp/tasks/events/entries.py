"""Finding the long videos that annotations of events name."""

import glob
from collections import defaultdict
from pathlib import Path

from vlp.data.annotations.events import Annotated, fitted, read_events
from vlp.data.entries import Entry
from vlp.data.long_videos import readable_videos
from vlp.data.media.sources import Clip, unreadable
from vlp.data.records import VideoEvents
from vlp.data.rules import CURRENT_RULES, FIRST_RULES
from vlp.data.sample import Sample
from vlp.errors import UserError


def event_entries(annotations: Path, root: Path | None, rules: int = CURRENT_RULES) -> list[Entry]:
    """Return each video with every annotator's events. `annotations` is a file, or a pattern for several."""
    files = [annotations] if annotations.exists() else sorted(map(Path, glob.glob(str(annotations))))  # noqa: PTH207
    annotated: dict[str, list[Annotated]] = defaultdict(list)
    for file in files or [annotations]:
        for name, annotation in read_events(file).items():
            annotated[name].append(annotation)
    root = root or annotations.parent
    videos, by_annotator = readable_videos(annotated, root, rules), {}
    for name, entry in videos.items():
        media = entry.sample.media
        if not (duration := media.duration if isinstance(media, Clip) else annotated[name][0].duration):
            raise UserError(f"{annotations}: {name} has no duration, which stored features need")
        by_annotator[name] = tuple(VideoEvents(duration, annotation.events) for annotation in annotated[name])
    entries = [
        Entry(Sample(name, videos[name].sample.media, texts), annotated[name][0].split, videos[name].path)
        for name, texts in fitted(by_annotator, annotations).items()
    ]
    if rules == FIRST_RULES:
        return entries
    lacking = (name for name in annotated if name not in videos and _is_for_testing(annotated[name]))
    return entries + [_without_video(name, annotated[name], root) for name in lacking]


def _is_for_testing(annotations: list[Annotated]) -> bool:
    return annotations[0].split == "test" or not any(annotation.events for annotation in annotations)


def _without_video(name: str, annotations: list[Annotated], root: Path) -> Entry:
    """Return the entry of a test video that cannot be read, since an evaluation server wants a line for every video."""
    by_annotator = tuple(VideoEvents(annotation.duration or 1.0, annotation.events) for annotation in annotations)
    media = unreadable(f"it is missing or unreadable in {root}")
    return Entry(Sample(name, media, by_annotator), annotations[0].split, None)


def without_empty_annotations(entry: Entry) -> Entry:
    annotations = tuple(annotation for annotation in entry.sample.texts if annotation.events)
    return entry._replace(sample=entry.sample._replace(texts=annotations))
