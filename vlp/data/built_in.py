"""A run takes the built-in data where the user names none. This file is training's only way to the shapes."""

from typing import Literal

from vlp.data.shapes.motion import captioned_clip
from vlp.data.shapes.questions import questioned_scene
from vlp.data.shapes.samples import Maker, Shapes, captioned_scene, grounded_scene
from vlp.data.shapes.stories import told_clip
from vlp.data.splits import Splits

NAME = "the built-in shapes"

SampleKind = Literal["captioned images", "captioned clips", "questions", "grounded captions", "events"]

_MAKERS: dict[SampleKind, Maker] = {
    "captioned images": captioned_scene,
    "captioned clips": captioned_clip,
    "questions": questioned_scene,
    "grounded captions": grounded_scene,
    "events": told_clip,
}


def built_in_splits(kind: SampleKind, training_size: int, held_out_size: int | None = None) -> Splits:
    """Return generated samples of one kind. By default a quarter as many are held out, from 8 to 200."""
    held_out_size = held_out_size or min(200, max(8, training_size // 4))
    return {
        "train": Shapes("train", training_size, _MAKERS[kind]),
        "val": Shapes("val", held_out_size, _MAKERS[kind]),
        "test": Shapes("test", held_out_size, _MAKERS[kind]),
    }
