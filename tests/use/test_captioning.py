import json
import shutil
import sys

import pytest
from helpers import launch

import vlp
from vlp.data.shapes.samples import Shapes
from vlp.errors import BadSample, UserError

IMAGES = [sample.media for sample in Shapes("test", 5)]


@pytest.fixture(scope="module")
def model(saved_model):
    return vlp.load(saved_model)


@pytest.mark.parametrize("decoding", [{}, {"beam_size": 3}, {"sample": True, "top_k": 20}])
def test_a_caption_does_not_depend_on_its_batch(model, decoding):
    together, alone = (
        model.caption(IMAGES, batch_size=3, **decoding),
        [model.caption(one, **decoding)[0] for one in IMAGES],
    )
    assert [one.text for one in together] == [one.text for one in alone]
    assert [one.confidence for one in together] == pytest.approx([one.confidence for one in alone], rel=1e-4)
    assert all(0 < one.confidence < 1 for one in together)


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
    assert [one.confidence for one in rounded] == pytest.approx(
        [one.confidence for one in model.caption(IMAGES, max_length=1)], rel=0.1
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
            "caption": one.text,
            "confidence": pytest.approx(one.confidence, abs=1e-5),
            "truncated": one.truncated,
        }
        for path, one in expected
    ]

    (tmp_path / "broken.jpg").write_text("<html>")
    assert (
        vlp_command("caption", tmp_path, "--model", saved_model, fails=True) == "error: 1 of 4 files could not be read"
    )
    out, log = capfd.readouterr()
    assert len(out.splitlines()) == 3
    assert "broken.jpg: not an image" in log


def test_a_model_loads_with_no_network_and_no_training_libraries(saved_model, tmp_path):
    IMAGES[0].save(tmp_path / "a.png")
    code = (
        "import socket, sys; socket.socket.connect = None\n"
        "sys.modules.update(dict.fromkeys(['deepspeed', 'webdataset', 'transformers', 'accelerate']))\n"
        "import vlp; print(vlp.load(sys.argv[1]).caption([sys.argv[2]])[0].text)"
    )
    assert launch(sys.executable, "-c", code, saved_model, tmp_path / "a.png").stdout.strip()


def test_help_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from vlp.cli import main; main([]); main(['caption', '-h'])"
    assert "--beam_size" in launch(sys.executable, "-c", code).stdout


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.safetensors", lambda content: content[:-100], "damaged"),
        ("config.json", lambda content: content[:-100], "damaged"),
        ("tokenizer.json", lambda content: content[:-100], "damaged"),
        ("config.json", lambda content: content.replace(b'"format_version": 1', b'"format_version": 9'), "newer vlp"),
    ],
)
def test_a_damaged_or_newer_model_is_named(saved_model, tmp_path, file, change, message):
    path = shutil.copytree(saved_model, tmp_path / "model") / file
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        vlp.load(path.parent)
