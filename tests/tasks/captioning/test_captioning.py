"""Captioning images from Python and from the command line."""

import json

import pytest
from helpers import write_karpathy

import vlp
from vlp.data.shapes.samples import Shapes
from vlp.errors import BadSample

IMAGES = [sample.media for sample in Shapes("test", 5)]


@pytest.fixture(scope="module")
def model(saved_model):
    return vlp.load(saved_model)


@pytest.mark.parametrize("decoding", [{}, {"beam_size": 3}, {"sample": True, "top_k": 20}])
def test_a_caption_does_not_depend_on_its_batch(model, decoding):
    together, alone = (
        model.caption(IMAGES, batch_size=3, **decoding),
        [model.caption(image, **decoding)[0] for image in IMAGES],
    )
    assert [caption.text for caption in together] == [caption.text for caption in alone]
    assert [caption.confidence for caption in together] == pytest.approx(
        [caption.confidence for caption in alone], rel=1e-4
    )
    assert all(0 < caption.confidence < 1 for caption in together)


def test_lengths_are_in_tokens(model):
    for length in (2, 11):
        (caption,) = model.caption(IMAGES[0], min_length=length, max_length=length)
        assert len(model.tokenizer.encode(caption.text)) == length


def test_a_seed_changes_the_samples(model):
    assert (
        model.caption(IMAGES, sample=True, seed=1)
        == model.caption(IMAGES, sample=True, seed=1)
        != model.caption(IMAGES, sample=True)
    )


def test_bf16_is_close(model, saved_model):
    rounded = vlp.load(saved_model, precision="bf16").caption(IMAGES, max_length=1)
    assert [caption.confidence for caption in rounded] == pytest.approx(
        [caption.confidence for caption in model.caption(IMAGES, max_length=1)], rel=0.1
    )


def test_a_stream_reads_only_one_batch_ahead(model):
    taken = []
    next(model.stream((taken.append(number) or IMAGES[0] for number in range(100_000)), batch_size=4))
    assert len(taken) == 8


def test_python_names_an_unreadable_file(model):
    with pytest.raises(BadSample, match=r"gone\.jpg: No such file"):
        model.caption([IMAGES[0], "gone.jpg"])


def test_a_folder_as_people_have_it(vlp_command, model, saved_model, tmp_path, capfd):
    (tmp_path / "été 2026").mkdir()
    good = [tmp_path / "a b.PNG", tmp_path / "z.tiff", tmp_path / "été 2026" / "chat.bmp"]
    for image, path in zip(IMAGES, good, strict=False):
        image.save(path)
    for stray in ("notes.txt", ".DS_Store", "._a b.PNG"):
        (tmp_path / stray).write_text("not an image")
    lines = [
        json.loads(line) for line in vlp_command("caption", tmp_path, "--model", saved_model, "--json").out.splitlines()
    ]
    expected = zip(good, model.caption(IMAGES[:3]), strict=True)
    assert lines == [
        {
            "file": str(path),
            "caption": caption.text,
            "confidence": pytest.approx(caption.confidence, abs=1e-5),
            "truncated": caption.truncated,
        }
        for path, caption in expected
    ]

    (tmp_path / "broken.jpg").write_text("<html>")
    assert (
        vlp_command("caption", tmp_path, "--model", saved_model, fails=True) == "error: 1 of 4 files could not be read"
    )
    out, log = capfd.readouterr()
    assert len(out.splitlines()) == 3
    assert "broken.jpg: not an image" in log


def test_evaluate_draws_the_same_samples_as_caption(vlp_command, saved_model, tmp_path):
    data, search = write_karpathy(tmp_path, test=4), ["--model", saved_model, "--sample"]
    vlp_command("evaluate", "coco", *search, *data, "--output", tmp_path / "scores")
    evaluated = json.loads((tmp_path / "scores" / "predictions" / "test.json").read_text())
    lines = vlp_command("caption", tmp_path / "images", *search, "--json").out.splitlines()
    captions = [json.loads(line)["caption"] for line in lines]
    assert [record["caption"] for record in evaluated] == captions
    assert len(set(captions)) == 4
