"""A scene is a few coloured shapes on a dark background."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from PIL import Image, ImageDraw

SIDE = 128  # An image is this many pixels wide and high.
COLOURS = {
    "red": (235, 60, 60),
    "green": (60, 200, 80),
    "blue": (70, 120, 250),
    "yellow": (245, 220, 50),
    "purple": (190, 80, 230),
    "white": (240, 240, 240),
}
RADII = {"small": 0.11, "large": 0.16}  # Like all lengths here, these are shares of the side.


def _ring(radii: Sequence[float]) -> list[tuple[float, float]]:
    angles = [2 * math.pi * corner / len(radii) for corner in range(len(radii))]
    return [(radius * math.sin(angle), -radius * math.cos(angle)) for radius, angle in zip(radii, angles, strict=True)]


_ARM = [(-0.3, -1.0), (0.3, -1.0), (0.3, -0.3)]
OUTLINES = {
    "circle": _ring([1.0] * 24),
    "square": [(-1.0, -1.0), (1.0, -1.0), (1.0, 1.0), (-1.0, 1.0)],
    "triangle": [(0.0, -1.0), (1.0, 1.0), (-1.0, 1.0)],
    "cross": [*_ARM, *((-y, x) for x, y in _ARM), *((-x, -y) for x, y in _ARM), *((y, -x) for x, y in _ARM)],
}


@dataclass(frozen=True)
class Thing:
    """This is one coloured shape, with its centre at `x` and `y`."""

    shape: str
    colour: str
    size: str
    x: float
    y: float

    @property
    def box(self) -> tuple[float, float, float, float]:
        radius = RADII[self.size]
        return self.x - radius, self.y - radius, self.x + radius, self.y + radius

    @property
    def cell(self) -> tuple[int, int]:
        """Return the row and column of its centre in a 3 × 3 grid."""
        return int(3 * self.y), int(3 * self.x)


@dataclass(frozen=True)
class Scene:
    things: tuple[Thing, ...]
    background: tuple[int, ...]

    def draw(self) -> Image.Image:
        image = Image.new("RGB", (SIDE, SIDE), self.background)
        pen = ImageDraw.Draw(image)
        for thing in self.things:
            radius = RADII[thing.size]
            corners = [(SIDE * (thing.x + radius * x), SIDE * (thing.y + radius * y)) for x, y in OUTLINES[thing.shape]]
            pen.polygon(corners, fill=COLOURS[thing.colour])
        return image


def random_scene(random: Random, most: int = 3) -> Scene:
    """Return up to `most` things of different colours, each inside its own ninth of the image."""
    count = random.randint(1, most)
    things = []
    for cell, colour in zip(random.sample(range(9), count), random.sample(list(COLOURS), count), strict=True):
        size = random.choice(list(RADII))
        room = 1 / 6 - RADII[size]
        y, x = ((index + 0.5) / 3 + random.uniform(-room, room) for index in divmod(cell, 3))
        things.append(Thing(random.choice(list(OUTLINES)), colour, size, x, y))
    return Scene(tuple(things), tuple(random.randint(15, 35) for _ in range(3)))
