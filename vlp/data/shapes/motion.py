"""Clips in which one shape moves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from PIL import Image

from vlp.data.media import Clip, Media
from vlp.data.shapes.scene import RADII, Scene, random_scene

DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}


@dataclass(frozen=True)
class MovingScene(Clip):
    """The scene is the clip's middle, so no single frame tells which way its thing goes."""

    scene: Scene
    direction: str
    distance: float

    def frames(self, at: Sequence[float], min_side: int | None) -> list[Image.Image]:
        (thing,), (across, down) = self.scene.things, DIRECTIONS[self.direction]
        offsets = [(moment - 0.5) * self.distance for moment in at]
        moved = [replace(thing, x=thing.x + across * offset, y=thing.y + down * offset) for offset in offsets]
        return [replace(self.scene, things=(one,)).draw() for one in moved]


def captioned_clip(random: Random, key: str) -> tuple[Media, tuple[str, ...]]:
    scene, direction, distance = (
        random_scene(random, most=1),
        random.choice(list(DIRECTIONS)),
        random.uniform(0.4, 0.65),
    )
    (thing,) = scene.things
    x, y = (
        random.uniform(edge, 1 - edge)
        for edge in (RADII[thing.size] + abs(part) * distance / 2 for part in DIRECTIONS[direction])
    )
    captions = tuple(
        f"a {random.choice(('', f'{thing.size} '))}{thing.colour} {thing.shape} {verb} {direction}"
        for verb in ("moves", "slides", "is moving")
    )
    return MovingScene(replace(scene, things=(replace(thing, x=x, y=y),)), direction, distance), captions
