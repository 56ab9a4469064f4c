import json

import pytest

from vlp.data.annotations import read_questions
from vlp.data.files import IMAGE_SUFFIXES, Folder
from vlp.data.records import Question
from vlp.errors import UserError


def official(folder, asked, answered):
    answers = [{"answer": word, "answer_confidence": "yes", "answer_id": 1} for word in ("red", "red", "pink")]
    kinds = {"answers": answers, "answer_type": "other", "question_type": "what color"}
    records = {
        "questions": [{"question_id": id, "image_id": 42, "question": f"Color {id}?"} for id in asked],
        "annotations": [{"question_id": id, "image_id": 42, **kinds} for id in answered],
    }
    for name in records:
        (folder / f"{name}.json").write_text(json.dumps({"data_subtype": "val2014", name: records[name]}))
    return folder / "questions.json", folder / "annotations.json"


def test_official_files_are_joined_by_id(tmp_path):
    questions, annotations = official(tmp_path, asked=[1, 2], answered=["2", "1"])
    file, answers = "COCO_val2014_000000000042.jpg", (("red", "red", "pink"), "other", "what color")
    assert read_questions(questions, annotations) == [Question(id, file, f"Color {id}?", *answers) for id in (1, 2)]
    assert read_questions(questions, None)[0] == Question(1, file, "Color 1?")
    assert read_questions(None, annotations)[0] == Question(2, file, "", *answers)


@pytest.mark.parametrize(
    ("asked", "answered", "message"),
    [
        ([1, 2], [1], "annotations.json lacks the questions 2 "),
        ([1], [1, 3], "questions.json lacks the questions 3 "),
        ([1, 1], [1], "ids 1 are repeated"),
    ],
)
def test_ids_that_do_not_match_are_named(tmp_path, asked, answered, message):
    with pytest.raises(UserError, match=message):
        read_questions(*official(tmp_path, asked, answered))


def test_swapped_files_are_refused(tmp_path):
    questions, annotations = official(tmp_path, [1], [1])
    with pytest.raises(UserError, match=r"annotations\.json has answers but no question"):
        read_questions(annotations, questions)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffImage;Question;Answer 1;Answer 2\r\na.jpg;How many?;2;two\r\n;;;\r\nb.jpg;Red?;yes;\r\n",
        "image,question,answers\na.jpg,How many?,2 | two\nb.jpg,Red?,yes\n",
        "image\tquestion\tanswers\na.jpg\tHow many?\t['2', 'two']\nb.jpg\tRed?\t[\"yes\"]\n",
        '{"image": "a.jpg", "question": "How many?", "answers": [2, "two"]}\n'
        '{"image": "b.jpg", "question": "Red?", "answers": true}\n',
    ],
)
def test_a_table_is_either_argument(tmp_path, text):
    path = tmp_path / "table"
    path.write_bytes(text.encode())
    expected = [Question(1, "a.jpg", "How many?", ("2", "two")), Question(2, "b.jpg", "Red?", ("yes",))]
    assert read_questions(path, None) == read_questions(None, path) == read_questions(path, path) == expected


def test_a_skipped_row_shifts_no_id(tmp_path, caplog):
    (tmp_path / "q.csv").write_text("image,question,answer\na.jpg,What, if anything?,dog\na.jpg,,\nb.jpg,Red?,no\n")
    assert read_questions(tmp_path / "q.csv", None) == [Question(3, "b.jpg", "Red?", ("no",))]
    assert "line 2" in caplog.text and "line 3" in caplog.text


def test_ids_and_splits_of_a_table_with_no_answers(tmp_path):
    (tmp_path / "q.csv").write_text("question_id,image,question,split\n0,a.jpg,Red?,dev\nq7,a.jpg,Big?,test\n")
    questions = read_questions(tmp_path / "q.csv", None)
    assert [(q.id, q.answers, q.split) for q in questions] == [(0, (), "val"), ("q7", (), "test")]


def test_real_vqa(real_data):
    questions = read_questions(real_data / "vqa/val_questions.json", real_data / "vqa/val_annotations.json")
    images = Folder(real_data / "vqa/images", IMAGE_SUFFIXES)
    assert len(questions) == 595
    assert {len(question.answers) for question in questions} == {10}
    assert len({images.find(question.file) for question in questions}) == 400
