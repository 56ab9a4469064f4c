"""What the annotation readers give: images or clips, and the text that people wrote about them."""

from dataclasses import dataclass
from typing import Literal

Split = Literal["train", "val", "test"]


@dataclass(frozen=True, slots=True)
class Captioned:
    """One image or clip with all of its captions."""

    id: int | str  # as the benchmark's server knows it: COCO's number, else the file or clip name
    file: str  # relative to the folder of images or videos
    captions: tuple[str, ...]  # as written; empty for a test image with no published captions
    split: Split | None = None  # None where the source has no splits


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
