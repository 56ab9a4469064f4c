"""Finding the photographs of Flickr30k Entities, and the clips of ActivityNet-Entities."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from vlp.data.annotations.entities import read_entities
from vlp.data.annotations.headerless import flickr_splits
from vlp.data.annotations.source import read_lines, report_skipped
from vlp.data.annotations.video_entities import GroundedSegment, read_video_entities
from vlp.data.entries import Entry, located
from vlp.data.files import IMAGE_SUFFIXES, stem_of, suffixes_under, walk
from vlp.data.long_videos import readable_videos
from vlp.data.media.sources import Clip, Segment, size_of
from vlp.data.records import Grounded
from vlp.data.rules import CURRENT_RULES
from vlp.data.sample import Sample
from vlp.errors import BadSample, UserError
from vlp.system import in_parallel


def entity_entries(entities: Path, images: Path, names: Path | None = None, rules: int = CURRENT_RULES) -> list[Entry]:
    """All, or those that the file `names` lists. Flickr's split lists count if they lie in or beside `entities`."""
    captions = read_entities(entities, {_photo(name) for name in read_lines(names)} if names else None, rules)
    listed = (flickr_splits(entities) if entities.is_dir() else {}) or flickr_splits(entities.parent)
    splits = {_photo(name): split for name, split in listed.items()}
    if not names and splits.keys() & captions.keys():
        report_skipped(entities, "images that are in no split", [name for name in captions if name not in splits])
        captions = {name: own for name, own in captions.items() if name in splits}
    suffixes = suffixes_under(rules, IMAGE_SUFFIXES)
    files = {_photo(file.name): file.name for file in walk([images], suffixes)} if images.is_dir() else {}
    records = [(name, files.get(name, name), own, splits.get(name)) for name, own in captions.items()]
    return located(records, images, suffixes, rules)


def _photo(name: str) -> str:
    """Flickr8k's `1056338697_4f7d7ce270.jpg` is Flickr30k's `1056338697.jpg`."""
    number, _, secret = (stem := stem_of(name)).partition("_")
    return number if number.isdecimal() and len(secret) == 10 else stem


def segment_entries(annotations: Path, root: Path, rules: int = CURRENT_RULES) -> list[Entry]:
    """Each segment of ActivityNet-Entities as a clip. It has its video's name, so that videos are held out whole."""
    by_video = defaultdict(list)
    for segment in read_video_entities(annotations):
        by_video[segment.video].append(segment)
    videos, late = readable_videos(by_video, root, rules), []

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
