"""What the annotation readers give: images or clips, and the text that people wrote about them."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Split = Literal["train", "val", "test"]
Box = tuple[float, float, float, float]  # left, top, right and bottom, from 0 to 1


class CaptionRecord(NamedTuple):
    """A caption as the data has it."""

    text: str
    style: str | None = None
    # A sentence that was not written about its image has labels, which are the only words in it that are true of that
    # image. A sentence that has no image has an empty tuple.
    labels: tuple[str, ...] | None = None

    @property
    def is_unpaired(self) -> bool:
        return self.labels is not None


@dataclass(frozen=True, slots=True)
class Captioned:
    """One image or clip with all of its captions."""

    id: int | str  # as the benchmark's server knows it: COCO's number, else the file or clip name
    file: str  # relative to the folder of images or videos
    captions: tuple[CaptionRecord, ...]  # as written; empty for a test image with no published captions
    split: Split | None = None  # None where the source has no splits

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(caption.text for caption in self.captions)


@dataclass(frozen=True, slots=True)
class Question:
    """One question about an image, with the answers that people gave."""

    id: int | str
    file: str  # relative to the folder of images
    text: str  # empty where only the annotations were read, as for scoring
    answers: tuple[str, ...] = ()  # one for each person, so with repeats; empty for a test set
    answer_type: str | None = None  # VQA's "yes/no", "number" or "other"
    question_type: str | None = None  # VQA's opening words, such as "how many"
    split: Split | None = None  # None where the source has no splits
    blanks: int = field(default=0, repr=False)  # the people who gave no answer; a run's digest of its data omits them


class Phrase(NamedTuple):
    start: int  # among its caption's words
    stop: int
    boxes: tuple[Box, ...]
    time: float | None = None  # in a clip, the moment of the boxes, from 0 to 1

    @property
    def box(self) -> Box:
        """Around all of them."""
        lefts, tops, rights, bottoms = zip(*self.boxes, strict=True)
        return min(lefts), min(tops), max(rights), max(bottoms)


class Grounded(NamedTuple):
    """A caption, and those of its phrases that have boxes."""

    words: tuple[str, ...]
    phrases: tuple[Phrase, ...]


class Event(NamedTuple):
    start: float  # in seconds
    end: float
    sentence: str
    confidence: float = 1.0


class VideoEvents(NamedTuple):
    """What one annotator has said of a long video."""

    duration: float
    events: tuple[Event, ...]  # by start, then end
