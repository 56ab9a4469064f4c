"""What a report shows of one image, clip or long video."""

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from vlp.tasks.results import Outline, Timeline


@dataclass(frozen=True)
class Example:
    """What the model wrote, and what people did."""

    name: str
    frames: Sequence[Image.Image]  # one for an image, several for a clip, none for stored features
    prediction: str
    references: Sequence[str]
    score: float | None = None
    question: str | None = None
    outlines: Sequence[Sequence[Outline]] = ()  # for each frame
    timeline: Timeline | None = None
