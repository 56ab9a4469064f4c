import json
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

from vlp.data.annotations import read_questions
from vlp.data.records import Question
from vlp.metrics.vqa import score_answers, soft_scores
from vlp.tasks.vqa.objective import AnswerClassification

ONE_BLANK = ["red", "", *["blue"] * 8]
ALL_DIFFERENT = ["red", "", *"bcdefghi"]


def accuracy(question):
    return score_answers({1: "red"}, {1: question}).accuracy


@pytest.mark.parametrize("people", [4, 5, 9, 11, 20])
def test_a_poll_of_any_size_is_scored_by_leaving_one_person_out(people):
    for matches in range(people + 1):
        answers = ("red",) * matches + ("blue",) * (people - matches)
        expected = fmean(min(1, (answers[:out] + answers[out + 1 :]).count("red") / 3) for out in range(people))
        assert accuracy(Question(1, "a.jpg", "", answers)) == pytest.approx(100 * expected)
        assert soft_scores(answers).get("red", 0) == pytest.approx(expected)


def official(answers):
    records = [{"answer": answer, "answer_id": number} for number, answer in enumerate(answers)]
    return json.dumps({"annotations": [{"question_id": 1, "image_id": 1, "answers": records}]})


def json_lines(answers):
    return json.dumps({"image": "a.jpg", "question": "Colour?", "answers": answers})


def one_cell(answers):
    return f"image,question,answers\na.jpg,Colour?,{'|'.join(answers)}"


def numbered_columns(answers):
    titles = ",".join(f"answer_{number}" for number in range(len(answers)))
    return f"image,question,{titles}\na.jpg,Colour?,{','.join(answers)}"


@pytest.mark.parametrize("layout", [official, json_lines, one_cell, numbered_columns])
@pytest.mark.parametrize(
    ("answers", "expected"), [(ONE_BLANK, 30), (ALL_DIFFERENT, 30), (["Red."], 100), (["crimson", "red"], 100)]
)
def test_a_blank_answer_is_a_person_who_agrees_with_nobody(tmp_path, layout, answers, expected):
    (tmp_path / "answers.txt").write_text(layout(answers))
    (question,) = read_questions(None, tmp_path / "answers.txt")
    assert "" not in question.answers
    assert accuracy(question) == pytest.approx(expected)


def test_empty_columns_after_a_single_answer_are_no_people(tmp_path):
    (tmp_path / "answers.csv").write_text(numbered_columns(["red", *[""] * 9]))
    assert accuracy(read_questions(None, tmp_path / "answers.csv")[0]) == 100


def test_training_targets_are_the_scores(monkeypatch):
    logits = torch.tensor([[0.0, 1.0]])
    network = SimpleNamespace(see=lambda inputs: None)
    monkeypatch.setattr("vlp.tasks.vqa.objective.AnswerHead.of", lambda _: SimpleNamespace(answers=["red", "blue"]))
    monkeypatch.setattr("vlp.tasks.vqa.objective.answer_logits", lambda *_: logits)
    question = Question(1, "a.jpg", "Colour?", ("red", *["blue"] * 8), blanks=1)
    loss = AnswerClassification(network)(SimpleNamespace(inputs=None, text=None, texts=[[question]]))
    assert loss["loss"].item() == pytest.approx(-(logits.log_softmax(1) * torch.tensor([0.3, 1])).sum().item())
