"""Learning styles from a few captions, and new words from labels and plain text."""

import json

import numpy as np
import pytest
from helpers import SMALL_MODEL, new_model, write_karpathy
from PIL import Image

import vlp
from vlp.data.annotations import read_captions
from vlp.data.annotations.labels import read_labels
from vlp.data.entries import Entry
from vlp.data.records import CaptionRecord
from vlp.data.sample import Sample
from vlp.data.text.sequences import IGNORE_INDEX
from vlp.tasks.captioning.head import learned_styles
from vlp.tasks.captioning.novel_objects import text_only_entries, with_unpaired_sentences
from vlp.tasks.captioning.samples import CaptionProcessor
from vlp.tasks.captioning.styles import repeated_styled_captions, style_tokens, with_plain_captions

QUICK = [
    *SMALL_MODEL,
    "--train.steps=150",
    "--train.batch_size=8",
    "--train.learning_rate=2e-3",
    "--train.eval_every=999",
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "File;Caption;Style\r\na.jpg;one; Positive\r\na.jpg;two;\r\na.jpg;three;plain\r\n"),
        (
            "a.jsonl",
            '{"file": "a.jpg", "caption": "one", "sentiment": 1}\n{"file": "a.jpg", "caption": ["two", "three"]}',
        ),
        (
            "senticap.json",
            '{"images": [{"filename": "a.jpg", "split": "train", "sentences": '
            '[{"raw": "one", "sentiment": 1}, {"raw": "two"}, {"raw": "three"}]}]}',
        ),
    ],
)
def test_styles_are_read_with_their_captions(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    (image,) = read_captions(tmp_path / name)
    assert [(caption.text, caption.style) for caption in image.captions] == [
        ("one", "positive"),
        ("two", None),
        ("three", None),
    ]


def test_a_styles_own_words_weigh_more_and_its_name_is_no_target():
    tokenizer = new_model().tokenizer
    styled = CaptionRecord("a large red circle", "bold")
    tokens = style_tokens([styled, styled, *[CaptionRecord("a red circle")] * 20], tokenizer)
    assert tokens == {("bold", *tokenizer.encode("large"))}
    processor = CaptionProcessor(tokenizer, 40, style_weights=dict.fromkeys(tokens, 4))
    (sequence,) = processor([styled], np.random.default_rng(0))
    assert tokenizer.decode(sequence.tokens) == "bold: a large red circle"
    weighted = zip(sequence.targets, sequence.weights, strict=True)
    counted = [(target, weight) for target, weight in weighted if target != IGNORE_INDEX]
    assert counted == list(zip([*tokenizer.encode(styled.text), tokenizer.specials.end], [1, 4, 1, 1, 1], strict=True))


def records(texts):
    return tuple(CaptionRecord(text) if isinstance(text, str) else text for text in texts)


def entry(*texts):
    return Entry(Sample(str(texts), b"", records(texts)), "train", None)


@pytest.mark.parametrize(("plain", "repeats"), [(3, 0), (39, 3), (999, 7)])
def test_rare_styled_captions_come_several_times_an_epoch(plain, repeats):
    again = repeated_styled_captions([entry(CaptionRecord("nice", "positive"), *["plain"] * plain)])
    assert [repeat.sample.texts for repeat in again] == [(CaptionRecord("nice", "positive"),)] * repeats


def test_only_a_new_label_is_learned_from_a_sentence_that_fits_the_labels():
    sentences = ["a cross and a circle", "two red crosses at the top", "a cross and a square", "across a square"]
    labelled = [entry("circle", "cross"), entry("square")]
    (taught,) = with_unpaired_sentences(labelled, sentences, [entry("a circle", "a square", "two squares")])
    assert {caption.text for caption in taught.sample.texts} == set(sentences[:2])
    tokenizer = new_model().tokenizer
    for sequence in CaptionProcessor(tokenizer, 40)(taught.sample.texts, np.random.default_rng(0)):
        assert tokenizer.decode([target for target in sequence.targets if target != IGNORE_INDEX]) in (
            "cross",
            "crosses",
        )


def test_a_large_text_is_spread_over_few_samples_and_none_is_lost():
    entries = text_only_entries(list(map(str, range(1000))), most=7)
    numbers = [int(caption.text) for entry in entries for caption in entry.sample.texts]
    assert (len(entries), sorted(numbers)) == (7, list(range(1000)))


def test_labels_come_from_a_table_folders_or_instances(tmp_path):
    (tmp_path / "a.csv").write_text("\ufeffMy labels\nImage,Labels\na.jpg,Teddy_Bear|dog\na.jpg,dog\n")
    (tmp_path / "classes" / "teddy bear").mkdir(parents=True)
    (tmp_path / "classes" / "teddy bear" / "a.jpg").touch()
    instances = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "category_id": 5}]}
    (tmp_path / "a.json").write_text(json.dumps(instances | {"categories": [{"id": 5, "name": "teddy bear"}]}))
    assert read_labels(tmp_path / "a.csv") == [("a.jpg", "a.jpg", ("dog", "teddy bear"))]
    assert read_labels(tmp_path / "classes") == [("teddy bear/a.jpg", "teddy bear/a.jpg", ("teddy bear",))]
    assert read_labels(tmp_path / "a.json") == [(1, "a.jpg", ("teddy bear",))]


@pytest.fixture
def colours(tmp_path):
    """Write plain pictures, and return the rows of their captions. Yellow ones have captions only for validation."""
    rows = ["file,caption,split,style"]
    for number in range(10):
        for colour in ("red", "blue", "yellow"):
            Image.new("RGB", (8, 8), colour).save(tmp_path / f"{colour}{number}.png", dpi=(number + 1,) * 2)
            if number < 2 or colour != "yellow":
                rows.append(f"{colour}{number}.png,a {colour} square,{'val' if number < 2 else 'train'},")
    return rows


def test_a_word_that_no_caption_holds_is_learned_from_labels_and_text(vlp_command, colours, tmp_path):
    (tmp_path / "captions.csv").write_text("\n".join(colours))
    (tmp_path / "labels.csv").write_text("file,label\n" + "\n".join(f"yellow{n}.png,yellow" for n in range(2, 10)))
    (tmp_path / "text.txt").write_text("a yellow square\na green square\n")
    flags = [f"--data.{name}={next(tmp_path.glob(f'{name}.*'))}" for name in ("labels", "text")]
    vlp_command(
        "finetune", "coco", *QUICK, f"--data.annotations={tmp_path}/captions.csv", *flags, "--output", tmp_path / "run"
    )
    assert json.loads((tmp_path / "run" / "scores.json").read_text())["val"]["F1 yellow"] == 100


def test_a_style_is_written_when_it_is_asked_for(vlp_command, colours, tmp_path):
    styled = [f"red{number}.png,a large red square,{'train' if number else 'val'},bold" for number in (0, 2, 3)]
    (tmp_path / "captions.csv").write_text("\n".join(colours + styled))
    vlp_command("finetune", "coco", *QUICK, f"--data.annotations={tmp_path}/captions.csv", "--output", tmp_path / "run")
    model = vlp.load(tmp_path / "run")
    said = [model.caption(tmp_path / "red1.png", style=style)[0].text for style in ("Bold", None)]
    assert said == ["a large red square", "a red square"]
    assert "CIDEr bold" in json.loads((tmp_path / "run" / "scores.json").read_text())["val"]


def test_a_labelled_image_that_is_also_evaluated_is_left_out_of_training(vlp_command, tmp_path):
    data = write_karpathy(tmp_path, train=4, val=2)
    (tmp_path / "labels.csv").write_text("file,label\nval-0.png,zebra\n")
    flags = [*data, "--data.labels", tmp_path / "labels.csv", "--output", tmp_path / "run"]
    log = vlp_command("finetune", "coco", *SMALL_MODEL, "--train.steps=1", *flags).err
    assert f"out of training that are also in validation or test: {tmp_path / 'images' / 'val-0.png'}" in log


def styles_trained(*samples):
    trained = with_plain_captions([Sample(key, None, records(texts)) for key, *texts in samples])
    return [[caption.style for caption in sample.texts] for sample in trained]


def test_plain_copies_are_added_only_where_most_images_have_no_plain_caption():
    styled = CaptionRecord("a cup", "cubist")
    mostly_styled = [("a", styled), ("b", styled), ("c", "a cup"), ("text", CaptionRecord("a mug", labels=()))]
    assert styles_trained(*mostly_styled) == [["cubist", None], ["cubist", None], [None], [None]]
    repeated = [("a", styled)] * 3
    assert styles_trained(*repeated, ("b", "a cup"), ("c", "a cup")) == [["cubist"]] * 3 + [[None]] * 2


def test_an_unprompted_model_writes_the_captions_though_every_row_has_a_style(vlp_command, tmp_path):
    rows = ["file,caption,style,split"]
    for number in range(4):
        for colour, style in (("red", "baroque"), ("blue", "cubist")):
            Image.new("RGB", (8 + number, 8), colour).save(tmp_path / f"{colour}{number}.png")
            rows.append(f"{colour}{number}.png,a {colour} square,{style},{'train' if number else 'val'}")
    (tmp_path / "paintings.csv").write_text("\n".join(rows))
    flags = ["--train.steps=80", "--train.batch_size=6", f"--data.annotations={tmp_path / 'paintings.csv'}"]
    vlp_command("finetune", "coco", *SMALL_MODEL, *flags, "--output", tmp_path / "run")
    model = vlp.load(tmp_path / "run")
    captions = model.caption([tmp_path / "red0.png", tmp_path / "blue0.png"])
    assert [caption.text for caption in captions] == ["a red square", "a blue square"]
    assert learned_styles(model.network) == ["baroque", "cubist"]
