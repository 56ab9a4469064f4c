"""This file writes true captions of a scene."""

import re
from random import Random

from vlp.data.shapes.scene import COLOURS, OUTLINES, Scene, Thing

PLACES = (("top left", "top", "top right"), ("left", "middle", "right"), ("bottom left", "bottom", "bottom right"))
_NAMED = re.compile(rf"\b({'|'.join(COLOURS)}) ({'|'.join(OUTLINES)})\b")


def captions(scene: Scene, random: Random, count: int) -> tuple[str, ...]:
    return tuple(random.choice((_listing, _listing, _placing, _relating))(scene, random) for _ in range(count))


def named_things(caption: str) -> list[tuple[str, str]]:
    """Return the colour and shape of each thing that a caption names."""
    return _NAMED.findall(caption)


def place(thing: Thing) -> str:
    row, column = thing.cell
    return PLACES[row][column]


def _listing(scene: Scene, random: Random) -> str:
    opening = random.choice(("", "", "there is ", "a picture of "))
    return opening + " and ".join(_name(thing, random) for thing in _shuffled(scene, random))


def _placing(scene: Scene, random: Random) -> str:
    prepositions = {"middle": "in", "left": "on", "right": "on"}
    return " and ".join(
        f"{_name(thing, random)} {prepositions.get(place(thing), 'at')} the {place(thing)}"
        for thing in _shuffled(scene, random)[:2]
    )


def _relating(scene: Scene, random: Random) -> str:
    if len(scene.things) == 1:
        return _placing(scene, random)
    first, second = _shuffled(scene, random)[:2]
    down, across = first.cell[0] - second.cell[0], first.cell[1] - second.cell[1]
    if abs(down) > abs(across):
        relation = "above" if down < 0 else "below"
    else:
        relation = "left of" if across < 0 else "right of"
    return f"{_name(first, random)} {relation} {_name(second, random)}"


def _name(thing: Thing, random: Random) -> str:
    size = f"{thing.size} " if random.random() < 0.4 else ""
    return f"a {size}{thing.colour} {thing.shape}"


def _shuffled(scene: Scene, random: Random) -> list[Thing]:
    return random.sample(scene.things, len(scene.things))
