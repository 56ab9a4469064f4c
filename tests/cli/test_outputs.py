"""No command writes over a file that it did not make, and each can write over what it did."""

import json
import os
import shutil

import pytest
from helpers import SMALL_MODEL, encoded, write_karpathy, write_shapes_shards, write_tar

from vlp.cli import evaluate
from vlp.errors import UserError
from vlp.outputs import claim, write_output
from vlp.report.comparison import is_comparison_page
from vlp.report.page import render

MINE = json.dumps([{"image_id": 1, "caption": "my own"}])
REFUSED = "which this command did not write"


def put(path, text=MINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_empty_file_a_link_and_a_pipe_can_be_written(tmp_path):
    (link := tmp_path / "link").symlink_to(put(tmp_path / "empty", ""))
    claim(link)
    write_output(link, b"result")
    assert (link.is_symlink(), (tmp_path / "empty").read_bytes()) == (True, b"result")
    with pytest.raises(UserError, match=REFUSED):
        claim(link)

    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:  # noqa: PTH123
        claim(pipe)
        write_output(pipe, b"result")
        assert reader.read() == b"result"


def test_check_leaves_the_first_shard_of_a_glob_and_replaces_its_own_page(vlp_command, tmp_path):
    shards = sorted(write_shapes_shards(tmp_path / "shards", [2, 2]).glob("*.tar"))
    before = files(tmp_path)
    assert f"00000.tar, {REFUSED}" in vlp_command("check", "--output", *shards, fails=True)
    assert files(tmp_path) == before
    for shard in shards:
        vlp_command("check", shard, "--output", tmp_path / "page.html")
        assert shard.name in (tmp_path / "page.html").read_text()


def test_check_names_members_of_unknown_kinds(vlp_command, tmp_path, capfd):
    write_tar(tmp_path / "other.tar", [("0.img", encoded()), ("0.cap", b"a dog")])
    vlp_command("check", tmp_path / "other.tar", "--output", tmp_path / "page.html", fails=True)
    assert "none of its 2 members (.cap, .img) is part of a sample" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("command", "page"),
    [
        (["check", "absent.tar"], "check.html"),
        (["compare", "absent", "missing"], "comparison.html"),
        (["explain", "absent.jpg", "--model=absent"], "explanation.html"),
    ],
)
def test_a_users_page_is_refused_before_any_input_is_read(vlp_command, tmp_path, monkeypatch, command, page):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / page, "<!doctype html>\n<title>Shards</title>")
    assert f"{page}, {REFUSED}" in vlp_command(*command, fails=True)


def test_explain_replaces_its_own_page_and_no_other_commands(vlp_command, saved_model, tmp_path):
    (tmp_path / "a.jpg").write_bytes(encoded())
    explain = ["explain", tmp_path / "a.jpg", "--model", saved_model, "--output", tmp_path / "page.html"]
    for word in ("circle", "square"):
        vlp_command(*explain, "--text", word)
        assert f'"word": "{word}"' in (tmp_path / "page.html").read_text()
    shutil.copy(saved_model.parent / "report.html", tmp_path / "page.html")
    assert REFUSED in vlp_command(*explain, fails=True)


def test_a_comparison_is_known_by_its_title(tmp_path):
    assert is_comparison_page(put(tmp_path / "a.html", render("base.html", title="Comparison")))
    assert not is_comparison_page(put(tmp_path / "b.html", render("base.html", title="Shards")))


def test_per_image_scores_replace_only_per_image_scores(vlp_command, tmp_path):
    references, results = put(tmp_path / "references.csv", "id,caption\n1,my own dog\n"), put(tmp_path / "results.json")
    score = ["score", "captions", results, references, "--per_image"]
    other = put(tmp_path / "other.json", json.dumps(json.loads(MINE), indent=1))
    before = files(tmp_path)
    for path in (references, results, other):
        assert "choose another --per_image" in vlp_command(*score, path, fails=True)
    assert files(tmp_path) == before
    vlp_command(*score, tmp_path / "each.json")
    vlp_command(*score, tmp_path / "each.json", "--ter")
    assert "TER" in json.loads((tmp_path / "each.json").read_text())[0]


@pytest.fixture
def evaluation(vlp_command, saved_model, tmp_path):
    write_karpathy(tmp_path / "data", train=1, val=2, test=2)
    flags = ["--model", saved_model, "--data.annotations", tmp_path / "data" / "dataset.json"]
    flags += ["--data.images", tmp_path / "data", "--output", tmp_path / "out"]
    return lambda *more, **options: vlp_command("evaluate", "coco", *flags, *more, **options)


@pytest.mark.parametrize("name", ["report.html", "scores.json", "predictions/test.json", "predictions"])
def test_evaluate_refuses_a_users_results_before_it_loads_the_model(evaluation, tmp_path, monkeypatch, name):
    monkeypatch.delattr(evaluate, "load")
    mine = put(tmp_path / "out" / name)
    assert mine.name in evaluation(fails=True)
    assert files(tmp_path / "out") == {mine: MINE.encode()}


@pytest.mark.parametrize("first_release", [False, True])
def test_evaluate_replaces_its_own_results_until_the_user_changes_them(evaluation, tmp_path, first_release):
    evaluation()
    if first_release:
        (tmp_path / "out" / ".vlp-evaluate").unlink()
    for split in ("val", "test"):
        evaluation("--split", split)
        assert list(json.loads((tmp_path / "out" / "scores.json").read_text())) == [split]
    put(tmp_path / "out" / "predictions" / "test.json")
    assert f"test.json, {REFUSED}" in evaluation(fails=True)


@pytest.mark.parametrize("name", ["summary.json", "report.html", "predictions/test.json", "run.json", ".partial/a"])
def test_training_refuses_a_folder_with_a_users_results(vlp_command, tmp_path, name):
    mine = put(tmp_path / "out" / name)
    flags = [*SMALL_MODEL, "--train.steps=1", "--output", tmp_path / "out"]
    assert name.partition("/")[0] in vlp_command("finetune", "coco", *flags, fails=True)
    assert files(tmp_path / "out") == {mine: MINE.encode()}
