"""Boxes reach a model from wherever they are stored, and a model that needs them does not run without them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import SMALL_MODEL, history, new_baseline

from vlp.data.media.features import read_features
from vlp.data.media.processor import _report_missing_boxes
from vlp.errors import BadSample

PIXELS = np.array([[0, 0, 100, 50], [50, 25, 200, 100]], np.float32)
FRACTIONS = [[0, 0, 0.5, 0.5], [0.25, 0.25, 1, 1]]


def save(path, array=None, **arrays):
    path.parent.mkdir(exist_ok=True)
    if arrays:
        np.savez(path, **arrays)
    else:
        np.save(path, array)
    return path


@pytest.fixture
def features(tmp_path):
    save(tmp_path / "cocobu_box/42.npy", PIXELS)
    return save(tmp_path / "cocobu_att/42.npz", feat=np.ones((2, 12)))


def test_boxes_in_pixels_are_scaled_and_the_estimate_is_said_once(features, caplog):
    assert [read_features(features).boxes.tolist() for _ in range(2)] == [FRACTIONS] * 2
    assert caplog.text.count("cocobu_box holds pixels but no image sizes") == 1


def test_relative_boxes_come_first_also_through_a_link(features, tmp_path, caplog):
    save(tmp_path / "cocobu_box_relative/42.npy", PIXELS / 400)
    (tmp_path / "link").symlink_to(features.parent)
    assert read_features(tmp_path / "link/42.npz").boxes.tolist() == (PIXELS / 400).tolist()
    assert not caplog.text


def test_a_missing_or_unfitting_box_file_is_named(features, tmp_path):
    box_file = save(tmp_path / "cocobu_box/42.npy", PIXELS[:1])
    with pytest.raises(BadSample, match=r"cocobu_box/42.npy: the boxes have shape \[1, 4\], not \[2, 4\]"):
        read_features(features)
    box_file.unlink()
    with pytest.raises(BadSample, match=r"cocobu_box/42\.npy: No such file"):
        read_features(features)


def test_a_model_that_never_saw_the_box_folder_keeps_its_inputs_and_says_so(features, caplog):
    _report_missing_boxes.cache_clear()
    image_processor = new_baseline("object_relation", frames=1).image_processor
    assert image_processor(read_features(features)).boxes.tolist() == [[[0, 0, 1, 1]] * 2]
    assert "runs without any" in caplog.text
    assert replace(image_processor, trained_on_boxes=True)(read_features(features)).boxes.tolist() == [FRACTIONS]


def test_object_relation_trains_on_a_box_folder_and_refuses_to_go_without(vlp_command, tmp_path):
    random = np.random.default_rng(0)
    for number in range(8):
        values = random.random((2, 12))
        save(tmp_path / f"whole/{number}.npz", feat=values, boxes=np.array(FRACTIONS))
        save(tmp_path / f"bare/{number}.npz", feat=values)
        save(tmp_path / f"cocobu_att/{number}.npz", feat=values)
        save(tmp_path / f"cocobu_box/{number}.npy", PIXELS)
    images = [
        {"filename": f"COCO_val2014_{number:012d}.jpg", "cocoid": number, "sentences": [{"raw": "a red circle"}]}
        | {"filepath": "val2014", "split": "train" if number < 6 else "val"}
        for number in range(8)
    ]
    (tmp_path / "dataset.json").write_text(json.dumps({"images": images}))

    def finetune(folder, **options):
        flags = [*SMALL_MODEL, "--architecture=object_relation", f"--data.annotations={tmp_path / 'dataset.json'}"]
        flags += ["--train.steps=2", "--train.batch_size=4", "--train.log_every=1"]
        flags += [f"--data.images={tmp_path / folder}", f"--output={tmp_path / 'runs' / folder}"]
        return vlp_command("finetune", "coco", *flags, **options)

    finetune("whole")
    finetune("cocobu_att")
    assert history(tmp_path / "runs/cocobu_att") == history(tmp_path / "runs/whole")
    assert "object_relation needs boxes" in finetune("bare", fails=True)
    caption = ["caption", "--model", tmp_path / "runs/cocobu_att/model"]
    assert "0.npz\t" in vlp_command(*caption, tmp_path / "cocobu_att/0.npz").out
    assert "1 of 1 files could not be read" in vlp_command(*caption, tmp_path / "bare/0.npz", fails=True)
