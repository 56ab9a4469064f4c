"""This file makes data sets of shapes. A sample is a function of its split and number, so nothing is stored."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from vlp.data.media.sources import Media
from vlp.data.records import CaptionRecord, Grounded, Phrase
from vlp.data.sample import Sample
from vlp.data.shapes.language import captions, named_things
from vlp.data.shapes.scene import Scene, random_scene

Maker = Callable[[Random, str], tuple[Media, tuple[Any, ...]]]


def captioned_scene(random: Random, key: str) -> tuple[Media, tuple[CaptionRecord, ...]]:
    scene = random_scene(random)
    return scene.draw(), tuple(map(CaptionRecord, captions(scene, random, 3 if key.startswith("train") else 5)))


def grounded_scene(random: Random, key: str) -> tuple[Media, tuple[Grounded, ...]]:
    """Return a scene whose captions have boxes. A phrase is a colour, which no two things share, and a shape."""
    picture, texts = captioned_scene(random, key)
    boxes = {thing.colour: (thing.box,) for thing in scene_of(key).things}
    grounded = []
    for caption in texts:
        words = tuple(caption.text.split())
        phrases = (Phrase(start, start + 2, boxes[word]) for start, word in enumerate(words) if word in boxes)
        grounded.append(Grounded(words, tuple(phrases)))
    return picture, tuple(grounded)


@dataclass(frozen=True)
class Shapes(Sequence[Sample]):
    """This data set has `make` generate each sample when it is read, with the sample's key as the seed."""

    split: str
    size: int
    make: Maker = captioned_scene

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, number: Any) -> Any:
        key = f"{self.split}-{range(self.size)[number]}"
        return Sample(key, *self.make(Random(key), key))


def scene_of(key: str) -> Scene:
    """Return the scene behind the image with this key, which is its ground truth."""
    return random_scene(Random(key))


def share_of_things_right(predictions: Iterable[tuple[str, str]]) -> float:
    """Return the share of the things named in (key, caption) pairs that are in their scene, by colour and shape."""
    named = [
        (colour, shape) in {(thing.colour, thing.shape) for thing in scene_of(key).things}
        for key, caption in predictions
        for colour, shape in named_things(caption)
    ]
    return sum(named) / max(1, len(named))
