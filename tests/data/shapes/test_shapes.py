import re
from itertools import pairwise

import numpy as np

from vlp.data.shapes.motion import DIRECTIONS, captioned_clip
from vlp.data.shapes.samples import Shapes, scene_of, share_of_things_right
from vlp.data.shapes.scene import COLOURS, SIDE
from vlp.data.text.tokenizer import Tokenizer


def box_of(image, colour):
    red, green, blue = COLOURS[colour]
    (rows, columns) = (np.asarray(image) == (red, green, blue)).all(axis=2).nonzero()
    return np.array([columns.min(), rows.min(), columns.max(), rows.max()]) / SIDE


def test_things_are_drawn_in_their_boxes():
    for sample in Shapes("test", 50):
        for thing in scene_of(sample.key).things:
            assert np.abs(box_of(sample.media, thing.colour) - thing.box).max() < 2 / SIDE


def test_captions_are_true_and_in_the_vocabulary():
    samples = list(Shapes("test", 200))
    assert share_of_things_right((sample.key, caption.text) for sample in samples for caption in sample.texts) == 1
    assert share_of_things_right((sample.key, other.texts[0].text) for sample, other in pairwise(samples)) < 0.2
    tokenizer = Tokenizer.from_texts(caption.text for sample in Shapes("train", 200) for caption in sample.texts)
    for caption in (caption for sample in samples for caption in sample.texts):
        assert len(tokenizer.caption(caption.text)) == len(caption.text.split())


def test_relations_are_true():
    checked = 0
    for sample in Shapes("test", 100):
        things = {thing.colour: thing for thing in scene_of(sample.key).things}
        for first, relation, second in re.findall(
            r"(\w+) \w+ (above|below|left of|right of) a (?:small |large )?(\w+)",
            "\n".join(caption.text for caption in sample.texts),
        ):
            across, down = things[first].x - things[second].x, things[first].y - things[second].y
            assert {"above": -down, "below": down, "left of": -across, "right of": across}[relation] > 0
            checked += 1
    assert checked > 20


def test_a_clip_moves_the_way_its_caption_says():
    for sample in Shapes("test", 30, captioned_clip):
        colour = sample.media.scene.things[0].colour
        first, last = (box_of(frame, colour) for frame in sample.media.frames([0, 0.99], None))
        assert tuple((last - first)[:2].round(1).clip(-0.1, 0.1) * 10) == DIRECTIONS[sample.texts[0].text.split()[-1]]
