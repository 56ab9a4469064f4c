"""Each published layout, as its authors ship it."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from vlp.data.annotations import read_captions
from vlp.data.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Folder
from vlp.data.records import Captioned, CaptionRecord
from vlp.errors import UserError


def captioned(id_, file, texts, split=None):
    return Captioned(id_, file, tuple(map(CaptionRecord, texts)), split)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder / next(iter(files))


def test_coco_joins_ids_given_as_text_and_names_orphans(tmp_path, caplog):
    images = [{"id": 2, "file_name": "b.jpg"}, {"id": "1", "file_name": "a.jpg"}]
    captions = [{"image_id": id, "caption": text} for id, text in [(1, "x\n"), ("2", "y"), (1, "z"), (77, "lost")]]
    path = write(tmp_path, {"coco.json": {"images": images, "annotations": captions}})
    assert read_captions(path) == [captioned(2, "b.jpg", ("y",)), captioned(1, "a.jpg", ("x\n", "z"))]
    assert "(1): 77" in caplog.text


def test_coco_image_info_has_no_captions(tmp_path):
    path = write(tmp_path, {"info.json": {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": []}})
    assert read_captions(path) == [captioned(1, "a.jpg", ())]


def test_karpathy(tmp_path):
    sentences = [{"raw": "A dog.", "tokens": ["a", "dog"]}]
    coco = {"cocoid": 42, "imgid": 0, "filepath": "val2014", "filename": "a.jpg", "split": "restval"}
    flickr = {"imgid": 1, "filename": "b.jpg", "split": "test"}
    path = write(tmp_path, {"k.json": {"images": [image | {"sentences": sentences} for image in (coco, flickr)]}})
    assert read_captions(path) == [
        captioned(42, "val2014/a.jpg", ("A dog.",), "train"),
        captioned("b.jpg", "b.jpg", ("A dog.",), "test"),
    ]


def test_flickr30k_lists_have_no_extensions_and_unlisted_images_stay_out(tmp_path, caplog):
    tokens = '1.jpg#0\t" Open\n1.jpg#1\tShut "\n2.jpg#0\tTwo .\n3.jpg#0\tThree .\n1.jpg.1#0\tStray .\n'
    path = write(tmp_path, {"results_20130124.token": tokens, "train.txt": "1\n", "val.txt": "2\n"})
    assert read_captions(path) == [
        captioned("1.jpg", "1.jpg", ('" Open', 'Shut "'), "train"),
        captioned("2.jpg", "2.jpg", ("Two .",), "val"),
    ]
    assert "(2): 3.jpg, 1.jpg.1" in caplog.text


def test_msvd_split_follows_the_ids(tmp_path):
    numbers = [1, 1200, 1201, 1300, 1301, 1970]
    sentences = "".join(f"vid{number}\ta man sings\n" for number in numbers)
    mapping = "".join(f"-tube_{number}_9 vid{number}\n" for number in numbers)
    samples = read_captions(write(tmp_path, {"sents.txt": sentences, "youtube_mapping.txt": mapping}))
    assert [sample.split for sample in samples] == ["train", "train", "val", "val", "test", "test"]
    assert (samples[0].id, samples[0].file) == ("vid1", "-tube_1_9")


@pytest.mark.parametrize("times", ["", "00.00.51.926\t00.00.54.129\t00.00.51.926\t00.00.54.129\t"])
def test_mpii_and_lsmdc(tmp_path, times):
    clip = "0001_American_Beauty_00.00.51.926-00.00.54.129"
    path = write(tmp_path, {"annotations.csv": f"{clip}\t{times}SOMEONE sits, then stands.\n"})
    assert read_captions(path) == [captioned(clip, clip, ("SOMEONE sits, then stands.",))]


@pytest.mark.parametrize("given", ["TrainList.txt", "TestCorpus.txt", "."])
def test_mvad(tmp_path, given):
    write(tmp_path, {"TrainList.txt": "FILM/video/DVS1.avi\n", "TrainCorpus.txt": "He runs.\n"})
    write(tmp_path, {"TestList.txt": "DVS2.avi\n", "TestCorpus.txt": "She waits.\n"})
    assert read_captions(tmp_path / given) == [
        captioned("DVS1", "FILM/video/DVS1.avi", ("He runs.",), "train"),
        captioned("DVS2", "DVS2.avi", ("She waits.",), "test"),
    ]


def test_folder_with_text_files(tmp_path, caplog):
    write(tmp_path, {"a.JPG": "", "a.TXT": "\ufeffOne\n\nTwo\n", "bare.png": "", "._a.jpg": "", "notes.txt": "hello"})
    write(tmp_path, {"clips/b.mp4": "", "clips/b.mp4.txt": "Three"})
    captions = {sample.file: sample.texts for sample in read_captions(tmp_path)}
    assert captions == {"a.JPG": ("One", "Two"), "bare.png": (), "clips/b.mp4": ("Three",)}
    assert "notes.txt" in caplog.text


def test_folder_divided_into_splits(tmp_path):
    write(tmp_path, {f"{split}/a.{kind}": "x" for split in ("train", "Validation") for kind in ("jpg", "txt")})
    assert {sample.file: sample.split for sample in read_captions(tmp_path)} == {
        "train/a.jpg": "train",
        "Validation/a.jpg": "val",
    }


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.json": '{"images": [\n{"id": 1,}]}'}, "line 2, column 10: not valid JSON"),
        ({"a.jsonl": '{"file": "a.jpg", "caption": "x"}\n{"file":\n'}, "line 2"),
        ({"a.json": {"images": [], "annotations": [{"image_id": 1, "bbox": []}]}}, "no 'caption'"),
        ({"a.json": {"images": [1, 2]}}, "wrong type"),
        ({"a.json": {"images": [{"id": 1, "file_name": name} for name in "ab"]}}, "both have the id 1"),
        ({"a.json": [1, 2]}, "expected records"),
        ({"a.csv": "\n"}, "is empty"),
        ({"a.csv": "file,caption\n"}, "lists no images"),
        ({"a.csv": "file,split\na.jpg,train\nb.jpg,test\n"}, "no caption column among file, split"),
        ({"a.csv": "a.jpg,A dog,train\n"}, "begin with a header"),
        ({"a.csv": "file,caption,split\na.jpg,x,holdout\n"}, "line 2: unknown split 'holdout'"),
        ({"a.csv": "file,caption,split\na.jpg,x,train\na.jpg,y,test\n"}, "a.jpg is in test and train"),
        ({"a.token": "a.jpg#0\tx\n", "train.txt": "a.jpg", "test.txt": "a.jpg"}, "in the test list too"),
        ({"TrainList.txt": "a.avi\nb.avi\n", "TrainCorpus.txt": "x\n"}, "line for line"),
        ({"TrainList.txt": "a.avi\n"}, "TrainCorpus.txt"),
    ],
)
def test_mistakes_are_named(tmp_path, files, message):
    with pytest.raises(UserError, match=message) as raised:
        read_captions(write(tmp_path, files))
    assert str(tmp_path) in str(raised.value)


def test_readers_import_nothing_heavy():
    code = "import sys, vlp.data.annotations; print({'torch', 'PIL', 'numpy', 'webdataset'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("annotations", "folder", "splits", "captions"),
    [
        ("coco/captions_val2017_50.json", "coco", {None: 50}, 250),
        ("flickr8k/Flickr8k.token.txt", "flickr8k/images", {"train": 6000, "val": 1000, "test": 1000}, 40_000),
        ("msrvtt/videodatainfo.json", "msrvtt/videos", {"train": 600, "val": 75, "test": 125}, 16_000),
        ("msvd/sents_lc_nopunc.txt", "msvd/videos", {"train": 6, "test": 2}, 314),
    ],
)
def test_real_data_sets(real_data, annotations, folder, splits, captions):
    samples = read_captions(real_data / annotations)
    assert Counter(sample.split for sample in samples) == splits
    assert sum(len(sample.captions) for sample in samples) == captions
    files = Folder(real_data / folder, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    assert len({files.find(sample.file) for sample in samples}) == len(samples)


def test_real_flickr_captions_keep_their_quotes(real_data):
    path = real_data / "flickr8k/Flickr8k.token.txt"
    written = dict(line.split("\t") for line in path.read_text().splitlines())
    for sample in read_captions(path):
        assert list(sample.texts) == [written[f"{sample.file}#{number}"].strip() for number in range(5)]
