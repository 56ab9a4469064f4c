import json
import logging

import pytest
from helpers import encoded, write_tar

from vlp.data.annotations import Columns, read_captions, read_questions
from vlp.data.annotations.entities import read_entities
from vlp.data.rules import FIRST_RULES
from vlp.data.shards.reader import Shard
from vlp.errors import UserError

SHOP = "image,title,description,alt_text\na.jpg,Cup 3,Holds more,a white cup\nb.jpg,Cup 4,Keeps warm,a tall mug\n"
SEPARATORS = "\u2028\u2029\x85\x0b\x0c\x1c\x1d\x1e"


@pytest.fixture
def written(tmp_path):
    def write(content):
        path = tmp_path / ("table.csv" if isinstance(content, str) else "table.json")
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


def first_image(path, **columns):
    image = read_captions(path, Columns(**columns))[0]
    return image.file, *image.texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SHOP, "any of title, description, alt_text may hold the captions.*--data.caption_column"),
        ([{"file": "a.jpg", "text": "a cup", "title": "Cup"}], "any of text, title may"),
        ("file,title,blip_caption\na.jpg,Cup,a white cup", "any of title, blip_caption may"),
        ("file,caption,captions\na.jpg,a cup,a mug", "any of caption, captions may"),
        ("image,video,caption\na.jpg,b.mp4,a cup", "any of image, video may hold the files.*--data.file_column"),
        ("image_1,image_2,caption\na.jpg,b.jpg,a cup", "any of image_1, image_2 may"),
        ("file_1,file_2,caption\na.jpg,b.jpg,a cup", "any of file_1, file_2 may"),
    ],
)
def test_ambiguous_columns_are_refused_by_name(written, content, message):
    with pytest.raises(UserError, match=message):
        read_captions(written(content), Columns(flag_prefix="--data."))


@pytest.mark.parametrize(
    "content",
    [
        "file,title,caption\na.jpg,Cup 3,a cup",
        "file,title,text\na.jpg,,a cup",
        "file,sentence_id,sentence\na.jpg,s1,a cup",
        "file_name,image_path,text\na.jpg,a.jpg,a cup",
        "image,photo,text\nhttps://example.org/7.jpg,a.jpg,a cup",
    ],
)
def test_columns_that_leave_no_doubt_need_no_flag(written, content):
    assert first_image(written(content)) == ("a.jpg", "a cup")


def test_a_column_that_is_passed_over_is_named(written, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vlp"), "propagate", True)
    with caplog.at_level(logging.INFO, "vlp"):
        read_captions(written("file,title,caption\na.jpg,Cup 3,a cup"))
    assert "the captions are in caption, not in title" in caplog.text


@pytest.mark.parametrize(
    ("content", "columns", "expected"),
    [
        (SHOP, {"caption": "alt_text"}, ("a.jpg", "a white cup")),
        (SHOP, {"caption": "Alt Text"}, ("a.jpg", "a white cup")),
        (SHOP, {"caption": "title,alt_text"}, ("a.jpg", "Cup 3", "a white cup")),
        ("file,caption_1,caption_2\na.jpg,a cup,a mug", {"caption": "caption_2"}, ("a.jpg", "a mug")),
        ("Katalog\nBild;Nr;Satz\na.jpg;1;rot; rund", {"file": "Bild", "caption": "satz"}, ("a.jpg", "rot; rund")),
        ([{"图": "a.jpg", "文": "杯子"}], {"file": "图", "caption": "文"}, ("a.jpg", "杯子")),
        ("image,video,caption\na.jpg,b.mp4,a cup", {"file": "video"}, ("b.mp4", "a cup")),
    ],
)
def test_named_columns_are_taken(written, content, columns, expected):
    assert first_image(written(content), **columns) == expected


@pytest.mark.parametrize("role", ["file", "caption", "style"])
def test_a_named_column_that_is_not_there_is_refused(written, role):
    with pytest.raises(UserError, match=f"no column 'caption_9'; give --{role}_column one of file, caption"):
        first_image(written("file,caption\na.jpg,a cup"), **{role: "caption_9"})


@pytest.mark.parametrize(("column", "style"), [(None, "cubist"), ("mood", "calm"), ("none", None)])
def test_the_style_column_is_chosen(written, column, style):
    (image,) = read_captions(written("file,caption,style,mood\na.jpg,a cup,cubist,calm"), Columns(style=column))
    assert [caption.style for caption in image.captions] == [style]


def test_styles_are_dropped_from_a_document_too(written):
    path = written({"annotations": [{"image_id": 1, "caption": "a cup", "style": "cubist"}]})
    assert read_captions(path, Columns(style="none"))[0].captions[0].style is None


def test_questions_take_a_file_column(written):
    path = written("image,photo,question,answer\na.jpg,b.jpg,What?,cup")
    assert read_questions(path, None, Columns("photo"))[0].file == "b.jpg"
    assert read_questions(path, None, rules=FIRST_RULES)[0].file == "a.jpg"
    with pytest.raises(UserError, match="any of image, photo"):
        read_questions(path, None)


def test_the_flags_reach_the_commands(written, vlp_command, tmp_path):
    table, results = written(SHOP), tmp_path / "results.json"
    captions = {"a.jpg": "a white cup", "b.jpg": "a tall mug"}
    results.write_text(json.dumps([{"file": file, "caption": caption} for file, caption in captions.items()]))
    assert "--caption_column" in vlp_command("score", "captions", results, table, fails=True)
    scores = vlp_command("score", "captions", results, table, "--caption_column=alt_text", "--json").out
    assert json.loads(scores)["ROUGE-L"] == 100

    for file in captions:
        (tmp_path / file).write_bytes(encoded())
    shard = ["shard", table, "--split=all", "--output", tmp_path / "shards"]
    assert "--caption_column" in vlp_command(*shard, fails=True)
    vlp_command(*shard, "--caption_column=alt_text")
    stored = Shard(tmp_path / "shards" / "00000.tar")
    assert {stored.captions(number)[0] for number in range(2)} == set(captions.values())


def test_a_resumed_first_run_keeps_its_column(written):
    assert read_captions(written(SHOP), rules=FIRST_RULES)[0].texts == ("Holds more",)


VIZWIZ = [
    {"image_id": 1, "caption": "A tin.", "is_precanned": False, "is_rejected": False},
    {"image_id": 1, "caption": "Quality issues are too severe.", "is_precanned": True, "is_rejected": False},
    {"image_id": 2, "caption": "qwerty", "is_precanned": False, "is_rejected": True},
]
VIZWIZ_TABLE = "\n".join(",".join(map(str, row)) for row in [VIZWIZ[0], *map(dict.values, VIZWIZ)])


@pytest.mark.parametrize("content", [{"annotations": VIZWIZ}, VIZWIZ, VIZWIZ_TABLE])
def test_rejected_and_precanned_captions_are_dropped(written, content):
    path = written(content)
    assert [image.texts for image in read_captions(path)] == [("A tin.",), ()]
    assert [len(image.captions) for image in read_captions(path, rules=FIRST_RULES)] == [2, 1]


def test_an_image_with_only_rejected_captions_is_not_scored(written, vlp_command, tmp_path):
    results = tmp_path / "results.json"
    results.write_text(json.dumps([{"image_id": 1, "caption": "a tin"}, {"image_id": 2, "caption": "a box"}]))
    printed = vlp_command("score", "captions", results, written({"annotations": VIZWIZ}), "--json")
    assert json.loads(printed.out)["ROUGE-L"] == 100
    assert "rejected or precanned captions (2)" in printed.err
    assert "no reference captions (1): 2" in printed.err


@pytest.mark.parametrize(
    ("files", "ids"),
    [
        (["val2014/COCO_val2014_000000000073.jpg", "coco/images/val2017/000000000139.jpg"], [73, 139]),
        (["000000000139.jpg", "a.jpg"], [139, "a.jpg"]),
        (["cats/000000000001.jpg", "012345678905.jpg"], None),
        (["COCO_val2014_000000000073.jpg", "val2017/000000000073.jpg"], None),
    ],
)
def test_cocos_file_names_give_cocos_ids(written, files, ids):
    path = written([{"image": file, "caption": ["a cup"]} for file in files])
    assert [(image.id, image.file) for image in read_captions(path)] == list(zip(ids or files, files, strict=True))
    assert [image.id for image in read_captions(path, rules=FIRST_RULES)] == files


@pytest.mark.parametrize("separator", SEPARATORS)
def test_only_a_line_end_ends_a_caption(tmp_path, written, separator):
    caption = f"a cup{separator}on a table"
    tar = write_tar(tmp_path / "0.tar", [("0.jpg", encoded()), ("0.txt", f"{caption}\r\na mug\ra pot\n")])
    assert Shard(tar).captions(0) == (caption, "a mug", "a pot")
    assert Shard(tar, FIRST_RULES).captions(0) == ("a cup", "on a table", "a mug", "a pot")
    assert first_image(written(f"file,caption\na.jpg,{caption}\n")) == ("a.jpg", caption)

    files = {"Sentences/1.txt": caption, "Annotations/1.xml": "<a><size><width>9</width><height>9</height></size></a>"}
    archive = write_tar(tmp_path / "entities.tar", files.items())
    assert len(read_entities(archive)["1"]) == 1
    assert len(read_entities(archive, rules=FIRST_RULES)["1"]) == 2
