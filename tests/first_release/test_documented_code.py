"""The Python code of the first release's docs still runs word for word, on the models that that release stored."""

import json
import shutil
from pathlib import Path

import pytest
from doc_examples import check_baseline_data_and_objective, examples_under
from helpers import write_clip
from PIL import Image
from safetensors.torch import load, save_file

import vlp

pytestmark = pytest.mark.xdist_group("first_release")

CODE = Path(__file__).with_name("documented_code.md")


@pytest.fixture
def user_folder(unpacked, tmp_path, monkeypatch):
    """Work in a folder that has the pictures and clips that the docs name."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(unpacked / "data" / "images", "photos")
    for name in ("dog.jpg", "photo.jpg"):
        Image.open("photos/s21.png").convert("RGB").resize((320, 240)).save(name)
    write_clip("clip.mp4")
    write_clip("talk.mp4", rate=1)


def run_example(page, **names):
    """Run a page's example, with the names that the page takes as given. Return the names that it then has."""
    (code,) = examples_under(CODE, page)
    exec(code, names)
    return names


def test_extending(tmp_path):
    check_baseline_data_and_objective(examples_under(CODE, "extending.md"), tmp_path)


def test_scoring():
    scores = run_example("scoring.md")["scores"]
    assert scores.per_image.keys() == {1, 2}
    assert 0 < scores.per_image[1]["ROUGE-L"] < 100


def test_using(unpacked, user_folder, vlp_command, capfd):
    shutil.copytree(unpacked / "models" / "pretrained", "runs/coco/model")
    questions = f"--data.questions={unpacked / 'data' / 'questions.json'}"
    training = ["--init=runs/coco/model", "--train.steps=1", "--output=runs/vqa"]
    vlp_command("finetune", "vqa", questions, "--data.images=photos", *training)
    answer = run_example("using.md")["answer"]
    *captions, last_line = capfd.readouterr().out.splitlines()
    assert len(captions) == 2
    assert last_line.startswith(f"{answer.text} {answer.confidence}")


def test_explaining(unpacked, user_folder):
    explanation = run_example("explaining.md", model=vlp.load(unpacked / "models" / "pretrained"))["explanation"]
    assert list(explanation.words) == ["a", "dog", "on", "a", "beach"]
    assert explanation.maps.shape == (5, 1, 32, 32)


def test_grounding(unpacked, user_folder):
    shutil.copytree(unpacked / "models" / "ground", "runs/ground/model")
    last_region = run_example("grounding.md", vlp=vlp)["region"]
    assert tuple(last_region.box) == pytest.approx((40, 30, 220, 180), abs=5)


def test_events(unpacked, user_folder, vlp_command):
    """The stored model of events takes features, so this makes one that takes a video."""
    talk = {"duration": 12, "timestamps": [[2, 8]], "sentences": ["a red square"]}
    Path("events.json").write_text(json.dumps({"talk": talk}))
    data = ["--data.annotations=events.json", "--data.videos=.", "--data.hold_out=0", "--model.window=12"]
    model = [f"--init={unpacked / 'models' / 'pretrained'}", "--decoding.max_length=8"]
    training = ["--train.steps=1", "--train.batch_size=1", "--output=runs/dense"]
    vlp_command("finetune", "dense", *model, *data, *training)
    # One step does not teach it to find an event, so its gate is set to choose time tokens.
    weights = load(Path("runs/dense/model/model.safetensors").read_bytes())
    weights["heads.events.predictor.outputs.bias"][-1] = 20
    save_file(weights, "runs/dense/model/model.safetensors")
    events = run_example("events.md", vlp=vlp)["events"]
    assert 0 <= events[0].start < events[0].end <= 12


def test_steering(unpacked, user_folder, vlp_command):
    """No stored model has both styles and a joint embedding, so this gives styles to the one that has the embedding."""
    data = [f"--data.annotations={unpacked / 'data' / 'styles.csv'}", "--data.images=photos"]
    training = ["--contrastive=1", "--train.steps=1", "--train.batch_size=4", "--decoding.max_length=24"]
    vlp_command("finetune", "coco", f"--init={unpacked / 'models' / 'contrastive'}", *data, *training, "--output=run")
    (code,) = examples_under(CODE, "steering.md")
    names = {"model": vlp.load("run"), "images": ["dog.jpg"]}
    (steered,), (several,), matches = (eval(line, names) for line in code.splitlines())
    assert steered.text.startswith("A photo of")
    assert "frisbee" in steered.text
    assert len(several) == 5
    assert len(matches) == 10
