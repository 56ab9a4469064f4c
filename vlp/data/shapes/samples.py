"""Shapes as a data set. A sample is a function of its split and number, so nothing is stored."""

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
    """A phrase is a colour, which no two things share, and the shape after it."""
    picture, texts = captioned_scene(random, key)
    boxes = {thing.colour: (thing.box,) for thing in scene_of(key).things}
    return picture, tuple(
        Grounded(words, tuple(Phrase(at, at + 2, boxes[word]) for at, word in enumerate(words) if word in boxes))
        for words in (tuple(caption.text.split()) for caption in texts)
    )


@dataclass(frozen=True)
class Shapes(Sequence[Sample]):
    split: str
    size: int
    make: Maker = captioned_scene

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, number: Any) -> Any:
        key = f"{self.split}-{range(self.size)[number]}"
        return Sample(key, *self.make(Random(key), key))


def scene_of(key: str) -> Scene:
    """The truth behind a still sample, boxes included."""
    return random_scene(Random(key))


def share_of_things_right(predictions: Iterable[tuple[str, str]]) -> float:
    """Of the things that these captions name, by sample key, the share whose colour and shape are in the scene."""
    named = [
        (colour, shape) in {(thing.colour, thing.shape) for thing in scene_of(key).things}
        for key, caption in predictions
        for colour, shape in named_things(caption)
    ]
    return sum(named) / max(1, len(named))
