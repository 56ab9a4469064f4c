"""This file asks about a scene's colours, count and positions, and whether a shape is there."""

from collections.abc import Callable
from random import Random

from vlp.data.media.sources import Media
from vlp.data.records import Question
from vlp.data.shapes.language import place
from vlp.data.shapes.scene import COLOURS, OUTLINES, Scene, random_scene

Asker = Callable[[Scene, Random], tuple[str, str]]


def questioned_scene(random: Random, key: str) -> tuple[Media, tuple[Question, ...]]:
    """Return a scene with questions. For training it has several of each kind, which teach one shape from another."""
    scene = random_scene(random)
    questions: dict[str, Question] = {}
    for turn in range(4 if key.startswith("train") else 1):
        for kind, ask, answer_type in _KINDS:
            text, answer = ask(scene, random)
            questions.setdefault(text, Question(f"{key}-{kind}-{turn}", key, text, (answer,), answer_type, kind))
    return scene.draw(), tuple(questions.values())


def _colour(scene: Scene, random: Random) -> tuple[str, str]:
    thing = random.choice(scene.things)
    if [other.shape for other in scene.things].count(thing.shape) == 1:
        return f"what colour is the {thing.shape}?", thing.colour
    return f"what colour is the {place(thing)} shape?", thing.colour


def _count(scene: Scene, random: Random) -> tuple[str, str]:
    return "how many shapes are there?", str(len(scene.things))


def _position(scene: Scene, random: Random) -> tuple[str, str]:
    thing = random.choice(scene.things)
    return f"where is the {thing.colour} {thing.shape}?", place(thing)


def _presence(scene: Scene, random: Random) -> tuple[str, str]:
    there = [f"{thing.colour} {thing.shape}" for thing in scene.things]
    absent = [name for colour in COLOURS for shape in OUTLINES if (name := f"{colour} {shape}") not in there]
    answer = random.choice(("yes", "no"))
    return f"is there a {random.choice(there if answer == 'yes' else absent)}?", answer


_KINDS: list[tuple[str, Asker, str]] = [
    ("colour", _colour, "other"),
    ("count", _count, "number"),
    ("position", _position, "other"),
    ("presence", _presence, "yes/no"),
]
