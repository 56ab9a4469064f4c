"""The long videos that annotations name. Data sets of web videos always lack some, so those are skipped and counted."""

import glob
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from vlp.data.annotations.events import Annotated, fitted, read_events
from vlp.data.annotations.source import report_skipped
from vlp.data.annotations.video_entities import GroundedSegment, read_video_entities
from vlp.data.entries import Entry, located
from vlp.data.files import VIDEO_SUFFIXES
from vlp.data.media.sources import Clip, Segment, size_of, unreadable
from vlp.data.rules import CURRENT_RULES, FIRST_RULES
from vlp.data.records import Grounded, VideoEvents
from vlp.data.sample import Sample
from vlp.errors import BadSample, UserError
from vlp.system import in_parallel


def story_entries(annotations: Path, root: Path | None, rules: int = CURRENT_RULES) -> list[Entry]:
    """Each video with a `Story` for each annotator. `annotations` is a file, or a pattern for each annotator's."""
    files = [annotations] if annotations.exists() else sorted(map(Path, glob.glob(str(annotations))))  # noqa: PTH207
    annotated: dict[str, list[Annotated]] = defaultdict(list)
    for file in files or [annotations]:
        for name, one in read_events(file).items():
            annotated[name].append(one)
    root = root or annotations.parent
    videos, stories = _videos(annotated, root, rules), {}
    for name, entry in videos.items():
        media = entry.sample.media
        if not (duration := media.duration if isinstance(media, Clip) else annotated[name][0].duration):
            raise UserError(f"{annotations}: {name} has no duration, which stored features need")
        stories[name] = tuple(VideoEvents(duration, annotation.events) for annotation in annotated[name])
    entries = [
        Entry(Sample(name, videos[name].sample.media, texts), annotated[name][0].split, videos[name].path)
        for name, texts in fitted(stories, annotations).items()
    ]
    if rules == FIRST_RULES:
        return entries
    lacking = (name for name in annotated if name not in videos and _is_for_testing(annotated[name]))
    return entries + [_without_video(name, annotated[name], root) for name in lacking]


def _is_for_testing(annotations: list[Annotated]) -> bool:
    return annotations[0].split == "test" or not any(annotation.events for annotation in annotations)


def _without_video(name: str, annotations: list[Annotated], root: Path) -> Entry:
    """Return the entry of a test video that cannot be read, since an evaluation server wants a line for every video."""
    stories = tuple(VideoEvents(annotation.duration or 1.0, annotation.events) for annotation in annotations)
    media = unreadable(f"it is missing or unreadable in {root}")
    return Entry(Sample(name, media, stories), annotations[0].split, None)


def segment_entries(annotations: Path, root: Path, rules: int = CURRENT_RULES) -> list[Entry]:
    """Each segment of ActivityNet-Entities as a clip. It has its video's name, so that videos are held out whole."""
    by_video = defaultdict(list)
    for segment in read_video_entities(annotations):
        by_video[segment.video].append(segment)
    videos, late = _videos(by_video, root, rules), []

    def clips(name: str) -> Iterator[Entry]:
        if not isinstance(video := videos[name].sample.media, Clip):
            raise UserError(f"boxes are learned from videos, not from the stored features in {root}")
        width, height = size_of(video)
        for one in by_video[name]:
            if one.start >= video.duration:
                late.append(name)
                continue
            clip = Segment(video, max(0, one.start / video.duration), min(1, one.end / video.duration))
            yield Entry(Sample(name, clip, (_in_shares(one, width / height),)), one.split, videos[name].path)

    found = dict(zip(videos, in_parallel(lambda name: list(clips(name)), videos), strict=True))
    report_skipped(
        root, "videos that cannot be read", [name for name, own in found.items() if isinstance(own, BadSample)]
    )
    report_skipped(annotations, "segments that lie outside their video", late)
    return [entry for own in found.values() if not isinstance(own, BadSample) for entry in own]


def _in_shares(segment: GroundedSegment, aspect: float) -> Grounded:
    phrases = (
        one._replace(
            boxes=tuple((left, top * aspect, right, bottom * aspect) for left, top, right, bottom in one.boxes)
        )
        for one in segment.caption.phrases
    )
    return segment.caption._replace(phrases=tuple(phrases))


def _videos(names: Collection[str], root: Path, rules: int) -> dict[str, Entry]:
    """Those that are there and can be opened. ActivityNet's files may or may not have its ids' `v_`."""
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
