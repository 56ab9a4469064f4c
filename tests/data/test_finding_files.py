import os
import unicodedata

import pytest

from vlp.data.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Folder, walk
from vlp.errors import BadSample

MEDIA = IMAGE_SUFFIXES | VIDEO_SUFFIXES


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_walk_is_sorted_and_skips_strays_and_loops(tmp_path):
    touch(tmp_path, "c.JPG", "b/z.png", "a.jpeg", "._a.jpeg", ".cache/x.jpg", "notes.txt", "a.jpg.1")
    (tmp_path / "b/up").symlink_to(tmp_path)
    (tmp_path / "itself").symlink_to("itself")
    found = walk([tmp_path, tmp_path / "notes.txt", tmp_path / "missing"], IMAGE_SUFFIXES)
    assert [str(path.relative_to(tmp_path)) for path in found] == ["a.jpeg", "b/z.png", "c.JPG", "notes.txt", "missing"]


@pytest.mark.parametrize(
    ("file", "meant", "others"),
    [
        ("a.jpg", "a.jpg", ["x/a.jpg"]),
        ("a.jpg", "A.JPG", ["a.png", "x/a.jpg"]),
        ("café.jpg", unicodedata.normalize("NFD", "café.jpg"), ["cafe.jpg"]),
        ("film_00.51.926-00.54.129", "film/film_00.51.926-00.54.129.avi", ["film_00.51.926-00.54.avi"]),
        ("val2014/a.jpg", "a.jpg", ["dogs/a.jpg"]),
        ("C:\\photos\\cats\\a.jpg", "cats/a.jpg", ["dogs/a.jpg"]),
        ("cats/a.jpg", "all/cats/a.jpg", ["all/dogs/a.jpg"]),
        ("val2014/COCO_val2014_000000000042.jpg", "train2017/000000000042.jpg", ["train2017/000000000420.jpg"]),
        ("000000000042.jpg", "val2014/COCO_val2014_000000000042.jpg", []),
        ("42", "COCO_train2014_000000000042.jpg", ["042.jpg"]),
    ],
)
def test_find(tmp_path, file, meant, others):
    touch(tmp_path, meant, *others)
    assert Folder(tmp_path, MEDIA).find(file) == tmp_path / meant


@pytest.mark.parametrize(
    ("file", "present"),
    [
        ("2258277193_586949ec62.jpg.1", ["2258277193_586949ec62.jpg"]),
        ("a.jpg", ["a.jpg.1", "a.png"]),
        ("cats/1.jpg", ["dogs/1.jpg"]),
        ("cats/1.jpg", ["cats/2.jpg", "1.jpg"]),
        ("long" * 100, []),
    ],
)
def test_another_image_never_stands_in(tmp_path, file, present):
    touch(tmp_path, *present)
    with pytest.raises(BadSample, match=f"{file} is not in"):
        Folder(tmp_path, MEDIA).find(file)


@pytest.mark.parametrize(("file", "present"), [("a.jpg", ["x/a.jpg", "y/a.jpg"]), ("a", ["a.avi", "a.mp4"])])
def test_two_candidates_are_both_named(tmp_path, file, present):
    touch(tmp_path, *present)
    with pytest.raises(BadSample, match=", ".join(present)):
        Folder(tmp_path, MEDIA).find(file)


@pytest.mark.parametrize("features", ["x.npy", "x.jpg.npz"])
def test_features_are_found_by_the_name_of_their_image(tmp_path, features):
    touch(tmp_path, "x.jpg", features)
    assert Folder(tmp_path, {".npy", ".npz"}).find("x.jpg") == tmp_path / features


def test_the_folder_is_listed_once_and_only_when_needed(tmp_path, monkeypatch):
    touch(tmp_path, "images/a.jpg", "images/b.jpg", "elsewhere.jpg")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    folder = Folder(tmp_path / "images", MEDIA)
    assert folder.find(str(tmp_path / "elsewhere.jpg")) == tmp_path / "elsewhere.jpg"
    assert folder.find("a.jpg").name == "a.jpg" and not listed
    assert [folder.find(stem).name for stem in "ab"] == ["a.jpg", "b.jpg"] and len(listed) == 1
