"""Finetuning on questions, and answering them."""

import json
from functools import partial

import pytest
from helpers import SMALL_MODEL

import vlp
from vlp.data.shapes.questions import questioned_scene
from vlp.data.shapes.samples import Shapes
from vlp.errors import UserError

SHORT = [*SMALL_MODEL, "--train.steps=2", "--train.batch_size=4", "--train.log_every=1"]


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    """Write VQA v2's files for three splits, with the images named as in COCO 2017."""
    folder = tmp_path_factory.mktemp("vqa")
    for first, split in enumerate(("train", "val", "test")):
        questions, annotations = [], []
        for image, sample in enumerate(Shapes(split, 6, questioned_scene), start=100 * first):
            sample.media.save(folder / f"{image:012d}.jpg")
            for number, asked in enumerate(sample.texts[: 1 + image % 4]):
                ids = {"image_id": image, "question_id": 1000 * image + number}
                questions.append(ids | {"question": asked.text})
                kinds = {"answer_type": asked.answer_type, "question_type": asked.question_type}
                annotations.append(ids | kinds | {"answers": [{"answer": asked.answers[0]}] * 10})
        head = {"data_type": "mscoco", "data_subtype": f"{split}2014"}
        (folder / f"{split}_q.json").write_text(json.dumps(head | {"questions": questions}))
        (folder / f"{split}_a.json").write_text(json.dumps(head | {"annotations": annotations}))
    return folder


@pytest.mark.parametrize("objective", ["classify", "write"])
def test_vqa_from_the_official_files_to_the_servers_format(vlp_command, official, saved_model, tmp_path, objective):
    val = ["--data.val_questions", official / "val_q.json", "--data.val_annotations", official / "val_a.json"]
    train = ["--data.questions", official / "train_q.json", "--data.annotations", official / "train_a.json"]
    flags = [
        *SHORT,
        "--train.steps=30",
        *train,
        *val,
        "--data.test_questions",
        official / "test_q.json",
        "--objective",
        objective,
    ]
    vlp_command("finetune", "vqa", *flags, "--init", saved_model, "--output", tmp_path)

    scores = read(tmp_path / "scores.json")
    assert list(scores) == ["val"]
    assert {"accuracy", "accuracy_with_wrong_image", "answer type: number"} <= set(scores["val"])
    scored = vlp_command("score", "vqa", tmp_path / "predictions" / "val.json", official / "val_a.json", "--json")
    assert json.loads(scored.out)["accuracy"] == scores["val"]["accuracy"]
    assert json.loads(vlp_command("evaluate", "vqa", "--model", tmp_path, *val).out) == scores

    ask = partial(vlp_command, "answer", "--model", tmp_path)
    lines = list(
        map(json.loads, ask("--questions", official / "test_q.json", "--images", official, "--json").out.splitlines())
    )
    assert [{key: line[key] for key in ("question_id", "answer")} for line in lines] == read(
        tmp_path / "predictions" / "test.json"
    )
    assert len(lines) == len(read(official / "test_q.json")["questions"])
    assert all(1 >= line["confidence"] >= line["runners_up"][0]["confidence"] >= 0 for line in lines)
    assert (
        ask(official / f"{200:012d}.jpg", read(official / "test_q.json")["questions"][0]["question"]).out
        == lines[0]["answer"] + "\n"
    )

    model, images = vlp.load(tmp_path), [official / f"{image:012d}.jpg" for image in (0, 1, 0)] * 25
    questions = ["where is it?", "how many shapes are there?", "is there a red square"] * 25
    alone = [model.answer(image, question)[0] for image, question in zip(images[:3], questions, strict=False)] * 25
    together = model.answer(images, questions)
    assert [answer.text for answer in together] == [answer.text for answer in alone]
    assert [answer.confidence for answer in together] == pytest.approx(
        [answer.confidence for answer in alone], rel=1e-3
    )


def test_vqa_from_a_table_holds_out_whole_images(vlp_command, official, tmp_path):
    rows = [f"{image:012d}.jpg;Is it {colour}?;yes" for image in range(6) for colour in ("red", "blue")]
    (tmp_path / "mine.csv").write_text("\r\n".join(["Image;Question;Answer", *rows]))
    vlp_command(
        "finetune",
        "vqa",
        *SHORT,
        "--data.annotations",
        tmp_path / "mine.csv",
        "--data.images",
        official,
        "--output",
        tmp_path / "run",
    )
    first, second = (record["question_id"] for record in read(tmp_path / "run" / "predictions" / "val.json"))
    assert (first % 2, second) == (1, first + 1)


def test_a_captioner_does_not_pretend_to_answer(saved_model):
    with pytest.raises(UserError, match="finetune vqa"):
        vlp.load(saved_model).answer(Shapes("test", 1)[0].media, "what is it?")
