"""This file makes short clips in which one shape moves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from PIL import Image

from vlp.data.media.sources import Clip, Media
from vlp.data.records import CaptionRecord
from vlp.data.shapes.scene import RADII, Scene, Thing, random_scene

DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}


@dataclass(frozen=True)
class MovingScene(Clip):
    """The scene is the clip's middle, so no single frame tells which way its thing goes."""

    scene: Scene
    direction: str
    distance: float

    def frames(self, at: Sequence[float], min_side: int | None) -> list[Image.Image]:
        return [replace(self.scene, things=(self.at(moment),)).draw() for moment in at]

    def at(self, moment: float) -> Thing:
        """Return the shape as it stands at a moment from 0 to 1."""
        (thing,) = self.scene.things
        across, down = DIRECTIONS[self.direction]
        offset = (moment - 0.5) * self.distance
        return replace(thing, x=thing.x + across * offset, y=thing.y + down * offset)


def random_motion(random: Random) -> MovingScene:
    """Return a clip whose shape stays inside the frame all the way."""
    scene = random_scene(random, most=1)
    direction = random.choice(list(DIRECTIONS))
    distance = random.uniform(0.4, 0.65)
    (thing,) = scene.things
    margins = [RADII[thing.size] + abs(component) * distance / 2 for component in DIRECTIONS[direction]]
    x, y = (random.uniform(margin, 1 - margin) for margin in margins)
    return MovingScene(replace(scene, things=(replace(thing, x=x, y=y),)), direction, distance)


def captioned_clip(random: Random, key: str) -> tuple[Media, tuple[CaptionRecord, ...]]:
    clip = random_motion(random)
    (thing,) = clip.scene.things
    captions = []
    for verb in ("moves", "slides", "is moving"):
        size = random.choice(("", f"{thing.size} "))
        captions.append(CaptionRecord(f"a {size}{thing.colour} {thing.shape} {verb} {clip.direction}"))
    return clip, tuple(captions)
