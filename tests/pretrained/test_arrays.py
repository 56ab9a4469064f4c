"""A model takes NumPy arrays and torch tensors wherever it takes images."""

import io

import numpy as np
import pytest
import torch
from helpers import new_model
from PIL import Image

from vlp.errors import BadSample, UserError
from vlp.tasks.grounding.head import BoxHead
from vlp.tasks.vqa.head import AnswerHead

PIXELS = np.random.default_rng(0).integers(256, size=(3, 20, 30, 3), dtype=np.uint8)
PICTURES = [Image.fromarray(pixels) for pixels in PIXELS]
CHANNELS_FIRST = torch.from_numpy(PIXELS).permute(0, 3, 1, 2)
BATCHES = {
    "uint8 array": PIXELS,
    "float array": PIXELS / 255,
    "channels-first array": CHANNELS_FIRST.numpy(),
    "uint8 tensor": CHANNELS_FIRST,
    "channels-last tensor": torch.from_numpy(PIXELS),
    "tensor with a gradient": (CHANNELS_FIRST / 255).requires_grad_(),
    "opaque alpha": np.concatenate([PIXELS, np.full_like(PIXELS[..., :1], 255)], axis=3),
}


@pytest.fixture(scope="module")
def model():
    return new_model()


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_every_layout_gives_the_captions_of_the_same_pictures(model, batch):
    expected = model.caption(PICTURES)
    assert len({caption.confidence for caption in expected}) == 3
    assert model.caption(batch) == model.caption(list(batch)) == expected
    assert model.caption(batch[1]) == model.caption(PICTURES[1])


def test_a_grey_array_is_one_image(model):
    grey = PIXELS[0, ..., 0]
    expected = model.caption(Image.fromarray(grey))
    for array in (grey, grey[..., None], torch.from_numpy(grey)[None], grey[None, ..., None]):
        assert model.caption(array) == expected


def test_a_stream_takes_one_array_or_a_batch(model):
    assert [captions for _, captions in model.stream(PIXELS[0])] == [model.caption(PICTURES[0])]
    assert [best for _, (best,) in model.stream(CHANNELS_FIRST)] == model.caption(PICTURES)


@pytest.mark.parametrize("dtype", [str, object])
def test_an_array_of_paths_is_a_list_of_files(model, tmp_path, dtype):
    paths = [str(tmp_path / f"{number}.png") for number in range(3)]
    for picture, path in zip(PICTURES, paths, strict=True):
        picture.save(path)
    assert model.caption(np.array(paths, dtype)) == model.caption(PICTURES)


def test_answers_take_arrays():
    model = new_model()
    model.network.set_heads(AnswerHead(model.network.spec, ["yes", "no"], 20))
    questions = ["is it red", "is it a circle"]
    assert model.answer(CHANNELS_FIRST, questions[0]) == model.answer(PICTURES, questions[0])
    assert model.answer(PIXELS[0], questions) == model.answer(PICTURES[0], questions)


@pytest.mark.parametrize("image", [PIXELS[0], CHANNELS_FIRST[0] / 255, CHANNELS_FIRST[:1]])
def test_boxes_and_maps_are_those_of_the_same_picture(image):
    model, picture = new_model(), PICTURES[0]
    model.network.set_heads(BoxHead(model.network.spec, timed=False, max_phrase_length=1))
    assert model.regions(image) == model.regions(picture) != []
    assert model.ground(image, "a red circle") == model.ground(picture, "a red circle")
    assert np.array_equal(model.explain(image).maps, model.explain(picture).maps)


def test_a_task_for_one_image_refuses_a_batch(model):
    with pytest.raises(UserError, match="one image at a time, not 3"):
        model.explain(PIXELS, "red")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (PIXELS[0].astype(np.float32), "floats from 0 to 1"),
        (CHANNELS_FIRST / 127.5 - 1, "not normalised"),
        (PIXELS[0].astype(np.int64), "holds int64"),
        (PIXELS[None], r"shape \[1, 3, 20, 30, 3\]"),
        (torch.zeros(8, 20, 30), r"shape \[8, 20, 30\]"),
        (np.zeros(12), r"shape \[12\]"),
        (torch.zeros(12, requires_grad=True), r"shape \[12\]"),
        (None, "None is not an image"),
        (7, "type int is not an image"),
        ([PIXELS[0].tolist()], "type list is not an image"),
        ({"pixel_values": CHANNELS_FIRST}, "type dict is not an image"),
        (io.BytesIO(), "type BytesIO is not an image"),
    ],
)
def test_anything_else_is_refused_with_its_reason(model, given, message):
    with pytest.raises(BadSample, match=message):
        model.caption(given)


def test_a_failed_read_is_not_explained_as_a_blank_picture(model):
    with pytest.raises(BadSample, match="None is not an image"):
        model.explain(None, "red")
