"""What makes a rerun the same run: its own settings, and the content of its data and its starting weights."""

import json
import shutil
from functools import partial

import pytest
import torch
import yaml
from helpers import SMALL_MODEL, encoded, history, rewound, write_karpathy, write_tar
from PIL import Image
from safetensors.torch import load_file, save_file

from vlp.cli import settings
from vlp.cli.settings import parse
from vlp.data.fingerprints import local_shards_fingerprint
from vlp.data.rules import CURRENT_RULES, FIRST_RULES
from vlp.data.shards.config import ShardsConfig
from vlp.distributed.world import World
from vlp.recipes import coco

SHORT = [*SMALL_MODEL, "--train.steps=2", "--train.batch_size=4", "--train.log_every=1", "--train.save_every=1"]


@pytest.fixture
def finetune(vlp_command, tmp_path):
    data = write_karpathy(tmp_path / "data", train=8, val=2)
    return partial(vlp_command, "finetune", "coco", *SHORT, *data, "--output", tmp_path / "run")


def parsed(*flags):
    return parse(coco.Config, "coco", "vlp finetune coco", list(map(str, flags)))


def test_a_run_resumes_with_its_own_settings_when_the_presets_have_changed(finetune, tmp_path, monkeypatch):
    finetune()
    rewound(tmp_path / "run", tmp_path / "half", 1)
    monkeypatch.setattr(settings, "CONFIGS", shutil.copytree(settings.CONFIGS, tmp_path / "configs"))
    (settings.CONFIGS / "coco" / "tiny.yaml").write_text("train: {learning_rate: 0.5}\nmodel: {depth: 1}")
    assert parsed("--output", tmp_path / "new").train.learning_rate == 0.5
    assert "Resuming after step 1" in finetune("--output", tmp_path / "half").err
    assert history(tmp_path / "half") == history(tmp_path / "run")
    assert "--train.learning_rate was" in finetune("--train.learning_rate=0.5", fails=True)
    assert "--preset was tiny and is now small" in finetune("--config=small", fails=True)


def test_a_record_of_the_first_format_keeps_the_first_rules(finetune, vlp_command, tmp_path):
    finetune()
    run = tmp_path / "run"
    assert parsed("--output", run).data.rules == CURRENT_RULES
    assert "holds another run" in vlp_command("pretrain", "--output", run, fails=True)
    record = json.loads((run / "run.json").read_text())
    del record["settings"]["--data.rules"]
    (run / "run.json").write_text(json.dumps(record | {"format_version": 1}))
    assert parsed("--output", run).data.rules == FIRST_RULES
    (run / "config.yaml").unlink()
    assert parsed("--output", run).data.rules == FIRST_RULES


@pytest.mark.parametrize("content", ['{"name": "mine"}', "[]", "<html>"])
def test_a_run_json_that_is_not_ours_is_left_alone(vlp_command, tmp_path, content):
    (tmp_path / "run.json").write_text(content)
    assert "is not vlp's" in vlp_command("finetune", "coco", "--output", tmp_path, fails=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_other_pictures_or_starting_weights_are_another_run(vlp_command, saved_model, tmp_path):
    start, data = shutil.copytree(saved_model, tmp_path / "start"), write_karpathy(tmp_path / "data", train=8, val=2)
    run = partial(vlp_command, "finetune", "coco", *SHORT, *data, "--init", start, "--output", tmp_path / "run")
    run()
    picture = tmp_path / "data" / "images" / "train-5.png"
    original = picture.read_bytes()
    Image.new("RGB", (64, 64)).save(picture)
    assert "the content of the pictures was" in run(fails=True)
    picture.write_bytes(original)
    assert "already finished" in run().err
    weights = load_file(start / "model.safetensors")
    save_file({name: weight * 0.5 for name, weight in weights.items()}, tmp_path / "halved")
    (tmp_path / "halved").replace(start / "model.safetensors")
    assert "the content of --init was" in run(fails=True)


def write_photographs(path, last_caption):
    """Write a shard that is nearly all image bytes, as real ones are."""
    captions = ["a dog"] * 19 + [last_caption]
    pairs = [[(f"{key}.jpg", encoded() + bytes(100_000)), (f"{key}.txt", text)] for key, text in enumerate(captions)]
    return write_tar(path, [member for pair in pairs for member in pair])


def test_one_caption_of_the_same_length_makes_other_shards(vlp_command, tmp_path):
    shard = write_photographs(tmp_path / "a.tar", "a dog")
    run = partial(vlp_command, "pretrain", *SHORT, "--data.shards", shard, "--output", tmp_path / "run")
    run()
    write_photographs(shard, "a dog")
    assert "already finished" in run().err
    write_photographs(shard, "a cat")
    assert "the content of 1 local --data.shards was" in run(fails=True)


def test_remote_shards_are_known_by_their_start(tmp_path):
    def identity(caption):
        write_tar(tmp_path / "a.tar", [("0.jpg", encoded()), ("0.txt", caption)])
        return ShardsConfig(shards=f"pipe:cat {tmp_path}/a.tar").open(1, 0, World.join()).identity

    assert identity("a dog") == identity("a dog") != identity("a cat")


def test_few_of_very_many_shards_are_opened(tmp_path):
    shards = [tmp_path / f"{number}.tar" for number in range(6400)]
    for shard in shards[::100]:  # Opening any other would fail.
        write_tar(shard, [("0.txt", "a dog")])
    before = local_shards_fingerprint(shards)
    write_tar(shards[6300], [("0.txt", "a cat")])
    assert local_shards_fingerprint(shards) != before


def test_training_switches_come_from_the_preset_and_not_from_the_starting_model(finetune, tmp_path):
    switches = ["--model.freeze_tower=true", "--model.dropout=0.4", "--model.max_tokens=7"]
    finetune(*switches, "--output", tmp_path / "start")
    start = tmp_path / "start" / "model"
    for preset in ("small", "base"):
        with_init, new = parsed("--config", preset, "--init", start).model, parsed("--config", preset).model
        assert (with_init.freeze_tower, with_init.dropout) == (new.freeze_tower, new.dropout)
        assert (with_init.max_tokens, with_init.width) == (new.max_tokens, 32)
    assert parsed("--init", start, "--model.freeze_tower=true").model.freeze_tower

    finetune("--init", start)
    assert yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["model"]["dropout"] == 0
    before, after = (load_file(folder / "model.safetensors") for folder in (start, tmp_path / "run" / "model"))
    assert any(not torch.equal(before[name], after[name]) for name in before if name.startswith("vision_encoder."))
