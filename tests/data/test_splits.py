"""No command trains on an image that another validates or tests on."""

import json
import logging
import shutil
from pathlib import Path

import pytest
from helpers import SMALL_MODEL, encoded, history, write_shapes_shards, write_tar
from PIL import Image

from vlp.data import copies
from vlp.data.entries import Entry, in_shards
from vlp.data.rules import FIRST_RULES
from vlp.data.sample import Sample
from vlp.data.shapes.samples import Shapes
from vlp.data.shards.config import ShardsConfig
from vlp.data.shards.listing import list_shards
from vlp.data.splits import for_training
from vlp.distributed.world import World
from vlp.errors import UserError
from vlp.recipes import coco, vqa

SHORT = [*SMALL_MODEL, "--train.steps=2", "--train.batch_size=4", "--train.log_every=1"]


def write_table(folder, splits):
    """Write a picture of its own for each of `splits`, as `0.png` and so on. A split of None is no column."""
    folder.mkdir(exist_ok=True)
    rows = ["file,caption,split" if splits[0] else "file,caption"]
    for number, (sample, split) in enumerate(zip(Shapes("train", len(splits)), splits, strict=True)):
        sample.media.save(folder / f"{number}.png")
        rows.append(f"{number}.png,picture {number}" + (f",{split}" if split else ""))
    (folder / "captions.csv").write_text("\n".join(rows))
    return folder / "captions.csv"


def keys(samples):
    return {sample.key for sample in samples}


@pytest.fixture
def sharded(vlp_command, tmp_path):
    """Return a function that runs `vlp shard` and gives the files that it wrote."""

    def run(table, *flags):
        output = tmp_path / f"shards{''.join(flags)}"
        vlp_command("shard", table, "--output", output, *flags)
        return {f"{entry.sample.texts[0].text.removeprefix('picture ')}.png" for entry in in_shards(str(output))}

    return run


@pytest.mark.parametrize("splits", [[None] * 16, ["train"] * 16 + ["test"] * 2], ids=["no splits", "no val split"])
def test_every_command_holds_out_the_same_images(vlp_command, sharded, tmp_path, splits):
    table = write_table(tmp_path / "data", splits)
    vlp_command("finetune", "coco", *SHORT, "--data.annotations", table, "--output", tmp_path / "run")
    evaluate = ["evaluate", "coco", "--model", tmp_path / "run", "--data.annotations", table, "--split=val"]
    vlp_command(*evaluate, "--output", tmp_path / "scored")
    validated, evaluated = (
        {record["image_id"] for record in json.loads((tmp_path / name / "predictions" / "val.json").read_text())}
        for name in ("run", "scored")
    )
    assert len(validated) == 4
    assert evaluated == validated == sharded(table, "--split=val")
    assert sharded(table) == {f"{number}.png" for number in range(16)} - validated
    assert len(sharded(table, "--split=all")) == len(splits)


def test_another_share_is_the_same_in_shards_and_finetuning(sharded, tmp_path):
    table = write_table(tmp_path / "data", [None] * 16)
    table.write_text(table.read_text() + "\nabsent.png,")
    splits = coco.Data(annotations=table, hold_out=0.5).read(training=True)
    assert len(splits["val"]) == 8
    assert sharded(table, "--hold_out=0.5", "--split=val") == keys(splits["val"])


def test_questions_with_no_answer_do_not_change_what_is_evaluated(tmp_path):
    write_table(tmp_path, [None] * 24)
    rows = [f"{number}.png,what is it?,{'a shape' if number % 2 else ''}" for number in range(24)]
    (tmp_path / "questions.csv").write_text("\n".join(["image,question,answer", *rows]))
    data = vqa.Data(questions=tmp_path / "questions.csv")
    assert keys(data.read(training=False, split="val")["val"]) == keys(data.read(training=True)["val"])
    assert list(data.read(training=False)) == ["test"]


def test_with_nothing_held_out_all_images_train_and_the_last_model_is_kept(vlp_command, tmp_path):
    table, run = write_table(tmp_path / "data", [None] * 8), tmp_path / "run"
    vlp_command("finetune", "coco", *SHORT, "--data.annotations", table, "--data.hold_out=0", "--output", run)
    assert history(run, "epoch") == [0.5, 1]
    assert history(run, "val_CIDEr") == []
    last = run / "checkpoints" / "step-00000002" / "model.safetensors"
    assert (run / "model" / "model.safetensors").read_bytes() == last.read_bytes()
    assert len(coco.Data(annotations=table, hold_out=0, rules=FIRST_RULES).read(training=True)["val"]) == 2


def test_a_renamed_copy_of_a_test_image_is_named_and_not_trained_on(vlp_command, sharded, tmp_path):
    table = write_table(tmp_path / "data", ["train"] * 4 + ["val", "test"])
    shutil.copy(tmp_path / "data" / "1.png", tmp_path / "data" / "5.png")
    log = vlp_command("shard", table, "--output", tmp_path / "logged").err
    assert f"also in validation or test: {tmp_path / 'data' / '1.png'}\n" in log
    splits = coco.Data(annotations=table).read(training=True)
    assert keys(splits["train"]) == sharded(table) == {"0.png", "2.png", "3.png"}
    assert keys(splits["test"]) == {"5.png"}
    assert len(coco.Data(annotations=table, rules=FIRST_RULES).read(training=True)["train"]) == 4


def entry(path, split):
    return Entry(Sample(str(path), path, ("a picture",)), split, path)


def test_files_that_differ_only_between_the_sampled_pieces_are_not_copies(tmp_path):
    (tmp_path / "a.bmp").write_bytes(bytes(100_000))
    (tmp_path / "b.bmp").write_bytes(bytes(20_000) + b"1" + bytes(79_999))
    assert copies.copied_images([entry(tmp_path / "a.bmp", "train")], [entry(tmp_path / "b.bmp", "val")]) == set()


@pytest.mark.parametrize(
    ("held_out", "is_same"), [("COCO_val2014_000000000042.jpg", True), ("dogs/000000000042.jpg", False)]
)
def test_a_number_is_an_image_only_in_coco(held_out, is_same):
    trained = Path("cats/000000000042.jpg")
    found = copies.copied_images([entry(trained, "train")], [entry(Path(held_out), "val")])
    assert found == ({trained} if is_same else set())


def test_finetuning_on_shards_leaves_out_the_samples_of_a_copied_shard(tmp_path):
    write_shapes_shards(tmp_path / "train", [3, 2])
    shutil.copy(tmp_path / "train" / "00001.tar", tmp_path / "val.tar")
    named = {"train": in_shards(str(tmp_path / "train")), "val": in_shards(str(tmp_path / "val.tar"))}
    assert keys(for_training(named, 0.1)["train"]) == {f"00000.tar:{number}" for number in range(3)}


@pytest.mark.parametrize("count", [2000, pytest.param(100_000, marks=pytest.mark.acceptance)])
def test_files_of_one_name_are_each_read_once_at_most(tmp_path, monkeypatch, count):
    entries = []
    for number in range(count):
        path = tmp_path / f"item{number}" / "front.jpg"
        path.parent.mkdir()
        path.write_bytes(b"%08d" % number)  # all are of one size
        entries.append(entry(path, None))
    opened, open_path = [], Path.open
    monkeypatch.setattr(
        Path, "open", lambda path, *more, **named: opened.append(path) or open_path(path, *more, **named)
    )
    splits = for_training({"train": entries}, 0.1)
    assert len(splits["val"]) == count - len(splits["train"]) == min(1000, count // 10)
    assert len(opened) == len(set(opened)) == count


def training_samples(shards, val_shards, **settings):
    config = ShardsConfig(shards=str(shards), val_shards=str(val_shards), **settings)
    return len(config.open(batch_size=1, seed=0, world=World.join()).train)


def test_validation_shards_are_named_and_not_trained_on(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vlp"), "propagate", True)
    shards = write_shapes_shards(tmp_path / "shards", [5, 3])
    assert training_samples(shards, shards / "00001.tar") == 5
    assert f"in --data.val_shards: {shards / '00001.tar'}" in caplog.text
    assert training_samples(shards, shards / "00001.tar", rules=FIRST_RULES) == 8
    assert training_samples(shards, shutil.copy(shards / "00000.tar", tmp_path / "renamed.tar")) == 3
    write_tar(shards / "val" / "00000.tar", [("0.jpg", encoded(Image.new("RGB", (9, 9)))), ("0.txt", "black")])
    assert training_samples(shards, shards / "val") == 8
    with pytest.raises(UserError, match="holds only shards that are in"):
        training_samples(shards / "val", shards)


def test_a_remote_shard_is_a_copy_by_its_name_and_its_start(tmp_path):
    local = write_shapes_shards(tmp_path / "local", [2, 2])
    served = shutil.copytree(local, tmp_path / "served")
    shutil.copy(write_shapes_shards(tmp_path / "other", [4, 2]) / "00001.tar", served / "00001.tar")
    remote = list_shards(f"pipe:cat {served}/{{00000..00001}}.tar")
    assert copies.copied_shards(list_shards(str(local)), remote) == {local / "00000.tar"}
    assert copies.copied_shards(remote, list_shards(str(local))) == {remote[0].location}
