"""Time and box tokens, from the data to the scripts that write them."""

from itertools import pairwise
from random import Random

import numpy as np
import pytest
import torch
from helpers import new_model, random_pixels
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from vlp.tasks.events.merging import merged, window_starts

from vlp.data.batch import pack
from vlp.data.media.processor import ImageProcessor
from vlp.data.records import Grounded, Phrase
from vlp.data.sample import Sample
from vlp.data.shapes.samples import Shapes
from vlp.data.shapes.stories import told_clip
from vlp.tasks.events.samples import EventProcessor, Window, random_window
from vlp.tasks.grounding.samples import GroundingProcessor, randomly_cropped
from vlp.tasks.locations.decoding import Span
from vlp.tasks.locations.tokens import BOX, SPAN, TIMED_BOX, LocationTokens

CAPTION = Grounded(
    ("a", "red", "circle", "and", "zebras"),
    (Phrase(1, 3, ((0.1, 0.2, 0.5, 0.9),), 0.3), Phrase(4, 5, ((0, 0, 1, 0.5),))),
)


def marked(axes, **config):
    model = new_model(window=8, **config)
    model.keep_only(marks=LocationTokens(model.network.spec.stack.vocabulary, axes, 8))
    return model


@pytest.mark.parametrize("axes", [SPAN, BOX, TIMED_BOX])
@torch.no_grad()
def test_stepwise_decoding_equals_the_teacher_forced_pass(axes):
    model, random = marked(axes, frames=2), np.random.default_rng(0)
    network, marks = model.network, model.network.spec.marks
    if axes == SPAN:
        sentences = EventProcessor(model.tokenizer, marks, 20, 2, 1)([Window(8, [(0, 3), (2, 8)], [])], random)
    else:
        sentences = GroundingProcessor(model.tokenizer, marks, 40, 256, 1)([CAPTION], random)
    visual, stepwise = network.see(random_pixels(1, frames=2)), []
    for sentence in sentences:
        state = network.start(visual, 1)
        for token, target in zip(sentence.tokens, sentence.targets, strict=True):
            log_probs = network.step(state, torch.tensor([[token]]))[0, 0]
            assert log_probs.exp().sum() == pytest.approx(1, abs=1e-4)
            stepwise += [-log_probs[target]] * (target >= 0)
    torch.testing.assert_close(
        network(visual, pack([sentences]))[: len(stepwise)], torch.stack(stepwise), atol=1e-4, rtol=0
    )


def test_marks_leave_a_models_captions_as_they_were():
    images = [sample.media for sample in Shapes("test", 4)]
    assert [one.text for one in marked(BOX).caption(images, beam_size=1)] == [
        one.text for one in new_model(window=8).caption(images, beam_size=1)
    ]


def test_boxes_follow_the_crop():
    picture = Image.new("RGB", (200, 100))
    picture.paste("white", (20, 20, 100, 90))
    sample, moved = Sample("a", picture, (CAPTION,)), set()
    for seed in range(10):
        _, media, (caption,) = randomly_cropped(sample, np.random.default_rng(seed), ImageProcessor(64))
        white = Image.fromarray((media.read().values[0, 0, ..., 0] > 127).numpy()).getbbox()
        assert [64 * edge for edge in caption.phrases[0].box] == pytest.approx(white, abs=1.1)
        moved.add(white)
    assert len(moved) > 5


def test_a_windows_spans_are_where_its_events_are_seen():
    for seed, sample in enumerate(Shapes("train", 10, told_clip)):
        _, media, (window,) = random_window(
            sample, np.random.default_rng(seed), ImageProcessor(32, 24), 1.0, augment=False
        )
        has_a_thing = (media.read().values[0].flatten(1).amax(dim=1) > 100).tolist()
        assert has_a_thing[: window.length] == [
            any(a <= frame < b for a, b in window.spans) for frame in range(window.length)
        ]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(4, 16))
@settings(derandomize=True, deadline=None)
def test_perfect_windows_merge_into_the_whole_story(lengths, size):
    truth = list(pairwise([0, *np.cumsum(lengths).tolist()]))
    starts, spans = window_starts(truth[-1][1], size), []
    for before, first in zip([0, *starts], starts, strict=False):
        seen = [Span(max(a, first), min(b, first + size), 1) for a, b in truth if a < first + size and b > first]
        spans = merged(spans, seen, first, before + size) if first else seen
    assert [span[:2] for span in spans] == truth


def test_windows_that_disagree_by_a_frame_give_each_event_once():
    for old, new in ((23, 25), (25, 23)):
        spans = merged([Span(10, old, 1), Span(old, 32, 1)], [Span(16, new, 1), Span(new, 40, 1)], 16, 32)
        assert [(len(spans), spans[0].first, spans[1].last)] == [(2, 10, 40)]


@pytest.mark.parametrize("seed", range(3))
def test_a_model_that_babbles_marks_still_gives_well_formed_results(seed):
    dense, ground = marked(SPAN, frames=2, seed=seed), marked(BOX, seed=seed)
    for model in (dense, ground):
        model.network.marker.ask.bias.data[-1] = 9
    clip, picture = Shapes("test", 3, told_clip)[seed].media, Image.new("RGB", (300, 100), "red")
    events = dense.events(clip, beam_size=1, max_length=2)
    assert events == sorted(events)
    assert len(events) > 2
    assert all(0 <= one.start < one.end <= clip.duration and 0 <= one.confidence <= 1 for one in events)
    for region in (regions := ground.regions(picture)):
        left, top, right, bottom = region.box
        assert 0 <= left < right <= 300
        assert 0 <= top < bottom <= 100
    assert max(one.box[2] for one in regions) > 100
    sentence = "Zoë's red circle, and a <b>square</b> 🙂"
    assert all(sentence[slice(*one.span)] == one.phrase for one in ground.ground(picture, sentence))


def test_each_frame_of_a_long_video_goes_through_the_tower_once():
    model, frames = marked(SPAN, frames=2), []
    model.network.marker.ask.bias.data[-1] = 9
    model.network.tower.register_forward_pre_hook(lambda _, inputs: frames.append(inputs[0].values.shape[1]))
    clip, _ = told_clip(Random(0), "test", seconds=(60, 60))
    assert model.events(clip, beam_size=1, max_length=1)
    assert sum(frames) <= 1.3 * clip.duration
    assert max(frames) <= 16
