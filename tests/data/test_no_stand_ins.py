"""A missing file stays missing, what a folder's listing skips is counted, and finding files takes linear time."""

import base64
import cProfile
import json
import pstats

import numpy as np
import pytest
from helpers import write_clip

from vlp.data.entries import located, with_flow_from
from vlp.data.files import IMAGE_SUFFIXES, MEDIA_SUFFIXES, VIDEO_SUFFIXES, walk
from vlp.data.media.sources import present
from vlp.data.rules import CURRENT_RULES, FIRST_RULES
from vlp.errors import BadSample
from vlp.tasks.events.entries import event_entries


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(root, files, rules=CURRENT_RULES, ids=None):
    records = [(key, file, (), None) for key, file in zip(ids or files, files, strict=True)]
    entries = located(records, root, IMAGE_SUFFIXES, rules)
    return [entry.path and entry.path.relative_to(root).as_posix() for entry in entries]


@pytest.mark.parametrize(
    ("missing", "other"),
    [
        ("cats/000000000001.jpg", "dogs/000000000001.jpg"),
        ("cats/000000000001.jpg", "val2017/000000000001.jpg"),
        ("cats/000000000001.jpg", "val2014/COCO_val2014_000000000001.jpg"),
        ("train2017/000000000001.jpg", "val2017/000000000001.jpg"),
        ("train2017/000000000001.jpg", "dogs/000000000001.jpg"),
        ("val2014/COCO_val2014_000000000001.jpg", "dogs/000000000001.jpg"),
        ("000000000001.jpg", "1.jpg"),
        ("1.jpg", "000000000001.jpg"),
        ("a.jpg", "a.mp4.jpg"),
    ],
)
def test_only_the_first_rules_take_another_image(tmp_path, missing, other):
    touch(tmp_path, other, "val2014/unrelated.jpg")
    assert found(tmp_path, [missing]) == [None]
    assert found(tmp_path, [missing], FIRST_RULES) == [other]


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("val2014/COCO_val2014_000000000042.jpg", "train2017/000000000042.jpg"),
        ("val2014/COCO_val2014_000000000042.jpg", "images/000000000042.jpg"),
        ("val2014/COCO_val2014_000000000042.jpg", "trainval/COCO_val2014_000000000042.jpg"),
        ("COCO_val2014_000000000042.jpg", "images/000000000042.jpg"),
        ("coco/train2017/000000000042.jpg", "val2014/COCO_val2014_000000000042.jpg"),
        ("train2017/000000000042.jpg", "000000000042.jpg"),
        ("000000000042.jpg", "images/COCO_val2014_000000000042.jpg"),
        ("42", "train2017/000000000042.jpg"),
        ("val2014/COCO_val2014_000000000042.jpg", "42.npz"),
        ("train2017/000000000042.jpg", "att/42.npz"),
    ],
)
def test_coco_is_found_in_either_years_naming(tmp_path, name, file):
    touch(tmp_path, file)
    assert found(tmp_path, [name], ids=[42]) == [file]


@pytest.mark.parametrize(
    ("file", "names", "expected"),
    [
        ("dogs/a.jpg", ["a.jpg", "dogs/a.jpg"], [None, "dogs/a.jpg"]),
        ("a.jpg", ["a.jpg", "cats/a.jpg"], ["a.jpg", None]),
        ("1.npy", ["cats/1.jpg", "dogs/1.jpg"], [None, None]),
        ("dogs/a.jpg", ["a.jpg", "A.JPG", "a"], ["dogs/a.jpg"] * 3),
    ],
)
def test_names_in_different_folders_never_share_a_file(tmp_path, file, names, expected):
    touch(tmp_path, file)
    assert found(tmp_path, names) == expected
    assert found(tmp_path, names, FIRST_RULES) == [file] * len(names)


def test_features_keep_to_one_naming_where_ids_and_file_names_are_both_numbers(tmp_path):
    touch(tmp_path, "1.npy", "2.npy")
    assert found(tmp_path, ["1.jpg", "2.jpg", "3.jpg"], ids=[7, 8, 1]) == ["1.npy", "2.npy", None]
    assert found(tmp_path, ["2.jpg", "9.jpg"], ids=[1, 2]) == ["1.npy", "2.npy"]


def test_a_line_of_a_table_is_not_given_to_a_second_image(tmp_path):
    numbers = base64.b64encode(np.array([0, 0, 1, 1], "<f4").tobytes()).decode()
    table = tmp_path / "regions.tsv"
    table.write_text(f"1\t9\t9\t1\t{numbers}\t{numbers}\n")
    assert found(table, ["dogs/000000000001.jpg", "cats/000000000001.jpg"], ids=[1, 2]) == ["1", None]


def test_flow_comes_from_the_clips_own_folder(tmp_path):
    for folder in ("rgb/cats", "rgb/dogs", "flow/dogs"):
        (tmp_path / folder).mkdir(parents=True)
        np.save(tmp_path / folder / "a.npy", np.ones((2, 3)))
    records = [(name, name, (), None) for name in ("cats/a.mp4", "dogs/a.mp4")]
    cat, dog = with_flow_from(tmp_path / "flow", located(records, tmp_path / "rgb", VIDEO_SUFFIXES))
    assert "cats/a.npy is not in" in cat.missing
    assert present(dog.sample.media).flow_width == 3


def test_a_missing_long_video_keeps_its_place_only_in_the_test_split(tmp_path):
    write_clip(tmp_path / "there.mp4")
    video = {"duration": 1, "annotations": [{"segment": [0, 1], "sentence": "a red circle"}]}
    subsets = {"there": "training", "lost": "training", "asked": "testing"}
    file = tmp_path / "youcook2.json"
    file.write_text(json.dumps({"database": {name: video | {"subset": subset} for name, subset in subsets.items()}}))
    there, asked = event_entries(file, tmp_path)
    assert (there.sample.key, asked.sample.key, asked.split) == ("there", "asked", "test")
    with pytest.raises(BadSample, match="missing or unreadable"):
        present(asked.sample.media)
    assert [entry.sample.key for entry in event_entries(file, tmp_path, FIRST_RULES)] == ["there"]


def test_a_heic_file_is_no_rival_under_the_first_rules(tmp_path):
    touch(tmp_path, "a.jpg", "a.heic", "b.HEIC")
    assert found(tmp_path, ["a", "b"], FIRST_RULES) == ["a.jpg", None]
    assert found(tmp_path, ["b"]) == ["b.HEIC"]


def test_other_media_in_a_folder_is_counted(tmp_path, caplog):
    touch(tmp_path, "a.jpg", "b.HEIC", "notes.txt", "._c.CR2", "c.CR2", "raw/d.cr2")
    touch(tmp_path, "e.jxl", "f.svg", "g.wmv", "h.flv", "i.3gp")
    assert [path.name for path in walk([tmp_path], MEDIA_SUFFIXES)] == ["a.jpg", "b.HEIC"]
    (message,) = caplog.messages
    assert "(2 .cr2, 1 .jxl, 1 .svg, 1 .wmv, 1 .flv, 1 .3gp): c.CR2, e.jxl" in message


@pytest.mark.parametrize(
    ("stored", "named"),
    [
        ("all/item{}/front.jpg", "item{}/front.jpg"),
        ("item{}/front.jpg", "C:\\shop\\item{}\\front.jpg"),
        ("item{}/front.npy", "item{}/front.jpg"),
        ("item{}/images/front.jpg", "item{}/images/FRONT"),
        ("item{}/train2017/000000000001.JPG", "item{}/train2017/000000000001.jpg"),
    ],
)
def test_twice_as_many_namesakes_take_twice_as_many_calls(tmp_path, stored, named):
    def calls(root, count):
        files = [stored.format(number) for number in range(count)]
        touch(root, *files)
        with cProfile.Profile() as profile:
            paths = found(root, [named.format(number) for number in range(count)])
        assert paths == files
        return pstats.Stats(profile).total_calls

    assert calls(tmp_path / "many", 100) < 2.1 * calls(tmp_path / "few", 50)
