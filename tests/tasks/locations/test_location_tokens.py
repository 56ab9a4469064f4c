"""Location and time tokens, from the data to the programs that decode them."""

from random import Random

import numpy as np
import pytest
import torch
from helpers import new_model, random_pixels
from PIL import Image

from vlp.data.batch import pack
from vlp.data.media.processor import ImageProcessor
from vlp.data.records import Grounded, Phrase
from vlp.data.sample import Sample
from vlp.data.shapes.samples import Shapes
from vlp.data.shapes.stories import told_clip
from vlp.tasks.events.head import EventHead
from vlp.tasks.events.samples import EventProcessor, Window
from vlp.tasks.grounding.head import BoxHead
from vlp.tasks.grounding.samples import GroundingProcessor, randomly_cropped
from vlp.tasks.locations.head import LocationHead
from vlp.tasks.locations.tokens import BOX, SPAN, TIMED_BOX

CAPTION = Grounded(
    ("a", "red", "circle", "and", "zebras"),
    (Phrase(1, 3, ((0.1, 0.2, 0.5, 0.9),), 0.3), Phrase(4, 5, ((0, 0, 1, 0.5),))),
)


def locating_model(axes, **config):
    """Return an untrained model with location tokens on these axes, in 8 bins each."""
    model = new_model(**config)
    spec = model.network.spec
    head = EventHead(spec, 8, 1.0, 40) if axes == SPAN else BoxHead(spec, timed=axes == TIMED_BOX, bins=8)
    model.network.set_heads(head.eval())
    return model


def open_the_gate(model):
    """Make a model write a location token wherever it may."""
    LocationHead.of(model.network).predictor.outputs.bias.data[-1] = 9


@pytest.mark.parametrize("axes", [SPAN, BOX, TIMED_BOX])
@pytest.mark.parametrize("prompt_length", [1, 5])
@torch.no_grad()
def test_prefill_and_decode_steps_equal_teacher_forcing(axes, prompt_length):
    model, random = locating_model(axes, frames=2), np.random.default_rng(0)
    captioner, tokens = model.network.captioner(), LocationHead.of(model.network).tokens
    if axes == SPAN:
        sequences = EventProcessor(model.tokenizer, tokens, 20, 256, 2, 1)([Window(8, [(0, 3), (2, 8)], [])], random)
    else:
        sequences = GroundingProcessor(model.tokenizer, tokens, 40, 256, 1)([CAPTION], random)
    visual, stepwise = model.see(random_pixels(1, frames=2)), []
    for sequence in sequences:
        prompt, rest = sequence.tokens[:prompt_length], sequence.tokens[prompt_length:]
        state, after_prompt = captioner.prefill(visual, [[prompt]])
        steps = [after_prompt, *(captioner.decode_step(state, torch.tensor([[token]])) for token in rest)]
        for log_probs, target in zip(steps, sequence.targets[prompt_length - 1 :], strict=True):
            assert log_probs.exp().sum() == pytest.approx(1, abs=1e-4)
            if target >= 0:
                stepwise.append(-log_probs[0, 0, target])
    losses = iter(captioner(visual, pack([sequences])))
    teacher_forced = [
        (position, next(losses))
        for sequence in sequences
        for position, target in enumerate(sequence.targets)
        if target >= 0
    ]
    after_prompts = [loss for position, loss in teacher_forced if position >= prompt_length - 1]
    torch.testing.assert_close(torch.stack(after_prompts), torch.stack(stepwise), atol=1e-4, rtol=0)


def test_location_tokens_leave_a_models_captions_as_they_were():
    images = [sample.media for sample in Shapes("test", 4)]
    assert [caption.text for caption in locating_model(BOX).caption(images, beam_size=1)] == [
        caption.text for caption in new_model().caption(images, beam_size=1)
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


@pytest.mark.parametrize("seed", [0, 2, 3])  # Some random weights only ever choose a window's last frame.
def test_a_model_that_babbles_locations_still_gives_well_formed_results(seed):
    dense, ground = locating_model(SPAN, frames=2, seed=seed), locating_model(BOX, seed=seed)
    for model in (dense, ground):
        open_the_gate(model)
    clip, picture = Shapes("test", 4, told_clip)[seed].media, Image.new("RGB", (300, 100), "red")
    events = dense.events(clip, beam_size=1, max_length=2)
    assert events == sorted(events)
    assert len(events) > 2
    assert all(0 <= event.start < event.end <= clip.duration and 0 <= event.confidence <= 1 for event in events)
    for region in (regions := ground.regions(picture)):
        left, top, right, bottom = region.box
        assert 0 <= left < right <= 300
        assert 0 <= top < bottom <= 100
    assert max(region.box[2] for region in regions) > 100
    sentence = "Zoë's red circle, and a <b>square</b> 🙂"
    assert all(sentence[slice(*region.span)] == region.phrase for region in ground.ground(picture, sentence))


def test_each_frame_of_a_long_video_goes_through_the_vision_encoder_once():
    model, frames = locating_model(SPAN, frames=2), []
    open_the_gate(model)
    model.network.vision_encoder.register_forward_pre_hook(lambda _, inputs: frames.append(inputs[0].values.shape[1]))
    clip, _ = told_clip(Random(0), "test", seconds=(60, 60))
    assert model.events(clip, beam_size=1, max_length=1)
    assert sum(frames) <= 1.3 * clip.duration
    assert max(frames) <= 16
