"""Tables as people, spreadsheets and other programs save them."""

import csv
import io
import json
import random

import pytest

from vlp.data.annotations import read_captions
from vlp.errors import UserError

PIECES = ["dog", "café", "犬", "كلب", "👩‍🔬", "<b>&amp;", '"', "'", ",", ";", "|", "\\", "#1", "\u2028", "\x85", " "]


@pytest.fixture
def read(tmp_path):
    def captions_by_file(text, encoding="utf-8"):
        (tmp_path / "captions").write_bytes(text.encode(encoding))
        return {sample.file: list(sample.texts) for sample in read_captions(tmp_path / "captions")}

    return captions_by_file


def random_captions(rng, pieces):
    def caption():
        return "".join(rng.choices(pieces, k=rng.randint(1, 8))).strip() or "dog"

    return {f"my {number}.jpg": [caption() for _ in range(rng.randint(1, 3))] for number in range(6)}


@pytest.mark.parametrize(
    "text",
    [
        'file,caption\nx/a.jpg,"Dog, running"\nb.PNG,Cat\nx/a.jpg,Pup\n',
        "\ufeffImage Path;CAPTION;\r\n;;\r\nx\\a.jpg;Dog, running;\r\n\r\nx\\a.jpg;Pup;\r\nb.PNG;Cat;\r\n",
        "sep=;\rMy photos;\rfile;caption\r./x/a.jpg;Dog, running\r./x/a.jpg;Pup\r./b.PNG;Cat",
        "title\tfilepath\nDog, running\tx/a.jpg\nPup\tx/a.jpg\nCat\tb.PNG\n",
        "image_name| comment_number| comment\nx/a.jpg| 0| Dog, running\nx/a.jpg| 1| Pup\nb.PNG| 0| Cat\n",
        "image,caption\nx/a.jpg,Dog, running\nx/a.jpg,Pup\nimage,caption\nb.PNG,Cat\n",
        'id, image, caption_1, caption_2\n1, x/a.jpg, "Dog, running", Pup\n2, b.PNG, Cat\n',
        "filepath,filename,captions\nval,x/a.jpg,\"['Dog, running', 'Pup']\"\nval,b.PNG,['Cat']\n",
        "x/a.jpg\tDog, running\nx/a.jpg\tPup\nb.PNG\tCat\n",
        "x/a.jpg,Dog, running\nx/a.jpg,Pup\nb.PNG,Cat\n",
        "Bild;Text dazu\nx/a.jpg;Dog, running\nx/a.jpg;Pup\nb.PNG;Cat\n",
        "Dog, running\tx/a.jpg\nPup\tx/a.jpg\nCat\tb.PNG\n",
        '{"file_name": "x/a.jpg", "text": ["Dog, running", "Pup"]}\n\n{"file_name": "b.PNG", "text": "Cat"}\n',
        '[{"Image": "x/a.jpg", "Captions": ["Dog, running", "Pup"]}, {"Image": "b.PNG", "Captions": ["Cat"]}]',
    ],
)
def test_every_spelling_gives_the_same_captions(read, text):
    assert read(text) == {"x/a.jpg": ["Dog, running", "Pup"], "b.PNG": ["Cat"]}


@pytest.mark.parametrize("delimiter", ",;\t")
def test_what_a_spreadsheet_writes_comes_back(read, delimiter):
    rng = random.Random(0)
    for _ in range(100):
        captions, text = random_captions(rng, [*PIECES, "\n"]), io.StringIO()
        writer = csv.writer(text, delimiter=delimiter, quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
        rows = [("file", "caption"), *((file, caption) for file in captions for caption in captions[file])]
        step = rng.choice([1, -1])
        writer.writerows(row[::step] for row in rows)
        assert read(text.getvalue(), "utf-8-sig") == captions


def test_json_lines_come_back(read):
    rng = random.Random(0)
    for _ in range(50):
        captions = random_captions(rng, [*PIECES, "\n", "\t"])
        lines = [json.dumps({"file": file, "captions": captions[file]}, ensure_ascii=False) for file in captions]
        assert read("\n".join(lines)) == captions


def test_quotes_in_unquoted_tsv_never_swallow_rows(read):
    rng = random.Random(0)
    for _ in range(200):
        captions = random_captions(rng, ['"', "a", " b"])
        captions = {file: [text + "." * (text[0] == '"') for text in texts] for file, texts in captions.items()}
        text = "".join(f"{file}\t{caption}\n" for file in captions for caption in captions[file])
        assert read(text) == captions


def test_stray_quotes_in_csv_never_swallow_rows(read):
    assert read('file,caption\na.jpg,"Stop\nb.jpg,A nail of 5"\n') == {"a.jpg": ['"Stop'], "b.jpg": ['A nail of 5"']}


def test_skipped_rows_are_named(read, caplog):
    text = "Export\ncaption,file\nDog,a.jpg\nNo file,\n,b.jpg\nToo,many,c.jpg\n"
    assert read(text) == {"a.jpg": ["Dog"], "b.jpg": []}
    assert [message.rpartition(": ")[2] for message in caplog.messages] == ["line 1", "line 6", "line 4", "line 5"]


def test_splits_and_numeric_ids(tmp_path):
    (tmp_path / "a.csv").write_text("image_id,caption,Split\n42,x,restval\n042,y,DEV\n42.0,z,\n")
    samples = read_captions(tmp_path / "a.csv")
    assert [(sample.id, sample.texts, sample.split) for sample in samples] == [
        (42, ("x", "z"), "train"),
        ("042", ("y",), "val"),
    ]


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1)])
def test_another_encoding_is_named(read, encoding, line):
    with pytest.raises(UserError, match=f"line {line}: this is not UTF-8"):
        read("file,caption\na.jpg,café\n", encoding)
