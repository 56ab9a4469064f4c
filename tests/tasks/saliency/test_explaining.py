"""Saliency maps of words, and their scores against boxes."""

import json

import numpy as np
import pytest
import torch
from helpers import captions_as_text, new_model, random_pixels
from PIL import Image

from vlp.data.batch import map_tensors
from vlp.data.media.features import Features, FeatureWidths
from vlp.data.media.processor import ImageProcessor
from vlp.data.media.sources import Clip
from vlp.data.records import Grounded, Phrase
from vlp.data.sample import Sample
from vlp.models.build import adapt_network
from vlp.tasks.saliency import probes as saliency
from vlp.tasks.saliency.close_ups import close_ups
from vlp.tasks.saliency.evaluation import score_pointing


def picture(**corners):
    """Return a black picture with a square of each colour, at its column and row of a 4 × 4 grid."""
    image = Image.new("RGB", (64, 64))
    for colour, (column, row) in corners.items():
        image.paste(colour, (16 * column + 3, 16 * row + 3, 16 * column + 13, 16 * row + 13))
    return image


@pytest.fixture(scope="module")
def model():
    """Return a model that has learned to name a square's colour, and was never told where that is."""
    model, random = new_model(image_size=64), np.random.default_rng(0)
    optimizer = torch.optim.Adam(model.network.parameters(), 2e-3)
    for _ in range(120):
        colours = random.choice(["red", "green", "blue"], 12)
        inputs = [model.image_processor(picture(**{colour: random.integers(4, size=2)})).values for colour in colours]
        text = captions_as_text([[model.tokenizer.encode(colour)] for colour in colours])
        model.network(model.see(random_pixels(1)._replace(values=torch.cat(inputs))), text).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize(("word", "x", "y"), [("red", 0.875, 0.125), ("blue", 0.125, 0.625)])
def test_a_word_peaks_on_its_thing(model, word, x, y):
    explanation = model.explain(picture(red=(3, 0), blue=(0, 2)), word)
    assert explanation.peaks[0][:2] == pytest.approx((x, y), abs=0.2)  # Neighbouring patches overlap.
    assert explanation.maps.sum() == pytest.approx(1)


class Changing(Clip):
    def frames(self, at, min_side):
        return [picture(red=(1, 2)) if 0.5 < moment < 0.75 else picture(blue=(3, 0)) for moment in at]


def test_in_a_clip_it_peaks_when_its_thing_is_there(model):
    explanation = model.explain(Changing(), "red")
    assert 0.5 < explanation.peaks[0].time < 0.75
    assert explanation.peaks[0][:2] == pytest.approx((0.375, 0.625), abs=0.125)  # This is the red square's own cell.
    assert [0.5 < explanation.times[frame] < 0.75 for frame in explanation.key_frames(3)] == [True] * 3


def test_the_pointing_game_counts_hits_beside_the_centres(model):
    def named(colour, box):
        return Grounded((colour,), (Phrase(0, 1, (box,)),))

    texts = (named("red", (0.7, 0, 1, 0.3)), named("blue", (0, 0.45, 0.3, 0.8)), named("blue", (0.4, 0.4, 1, 1)))
    scores = score_pointing(model, [Sample("a", picture(red=(3, 0), blue=(0, 2)), texts)])
    assert (scores["pointing"], scores["centre_pointing"]) == pytest.approx((200 / 3, 100 / 3))
    assert scores["attention_correctness"] > scores["centre_attention_correctness"]


def test_batched_probes_equal_a_loop_over_them(model, monkeypatch):
    monkeypatch.setattr(saliency, "_TOKENS_AT_ONCE", 40)
    sentences, probes = [[[5], [6, 7], [8]], [[9, 5]]], saliency.single_token_probes(model.see(random_pixels(1, 64)))
    first, second = saliency.word_losses(model.network, 0, probes, sentences)
    for patch in range(16):
        probe = map_tensors(lambda tensor, patch=patch: tensor[patch : patch + 1], probes)
        longer, shorter = (model.network(probe, captions_as_text([[tokens]])) for tokens in ([5, 6, 7, 8], [9, 5]))
        torch.testing.assert_close(first[:, patch], torch.stack([longer[0], longer[1] + longer[2], longer[3]]))
        torch.testing.assert_close(second[0, patch], shorter.sum())


def test_a_close_up_is_the_class_token_that_attends_to_one_patch():
    encoder = new_model(tower="test_vit", tower_options={"patch_size": 8}).network.vision_encoder
    pixels, vit, seen = random_pixels(1), encoder.backbone, []
    with torch.no_grad(), vit.blocks[-1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        _, of_patches, attention = close_ups(encoder, pixels)
        for patch in (0, 11):
            mask = torch.full((17, 17), -torch.inf).index_fill(1, torch.tensor(1 + patch), 0)
            expected = vit.norm(vit.blocks[-1](seen[0], attn_mask=mask))[0, 0]
            torch.testing.assert_close(of_patches.features[0, patch], expected, atol=1e-4, rtol=1e-4)
    assert 0.5 < attention.sum() < 1


@pytest.mark.parametrize("method", ["focused", "parts"])
@pytest.mark.parametrize("frames", [1, 4])
def test_every_kind_of_model_gives_a_map_for_each_word_and_frame(method, frames):
    model = new_model(tower="test_vit", tower_options={"patch_size": 8}, pool=2, frames=frames)
    explanation = model.explain(Changing(), "a zebra moves", method)
    assert explanation.maps.shape == (3, 12, 32, 32)
    assert explanation.timelines.sum(axis=1) == pytest.approx(1)

    model.network = adapt_network(model.network, model.network.spec.architecture, FeatureWidths(6)).eval()
    boxes = np.array([[0.6, 0.1, 0.8, 0.3]] * 5, np.float32) if frames == 1 else None
    stored = model.explain(Features(np.ones((5, 6), np.float32), boxes), "red", method)
    assert stored.maps.shape == (1, 1 if frames == 1 else 5, 32, 32)
    assert stored.peaks[0][:2] == pytest.approx((0.7, 0.2) if frames == 1 else (0.5, 0.5), abs=0.02)


def test_a_model_that_sees_the_middle_points_into_the_whole_picture():
    assert ImageProcessor(32, resize_to=32).window(200, 100) == (0.25, 0, 0.75, 1)


def test_the_command(vlp_command, saved_model, tmp_path):
    picture(red=(1, 1)).save(tmp_path / "a.png")
    explain = ["explain", tmp_path / "a.png", "--model", saved_model]
    record = json.loads(vlp_command(*explain, "--json").out)
    assert record["text"] == vlp_command("caption", *explain[1:]).out.split("\t")[1].strip()
    assert all(set(word) == {"word", "x", "y"} and 0 < word["x"] < 1 for word in record["words"])
    assert "no words" in vlp_command(*explain, "--json", "--text= ", fails=True)
    assert "at most 256 tokens" in vlp_command(*explain, "--json", "--text", "red " * 300, fails=True)
    assert ".html" in vlp_command(*explain, "--output", tmp_path / "a.png", fails=True)
