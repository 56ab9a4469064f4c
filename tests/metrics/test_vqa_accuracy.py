from types import SimpleNamespace

import pytest

from vlp.errors import UserError
from vlp.metrics.vqa import normalize_answer, score_answers, soft_scores


def truth(answers, answer_type=None, question_type=None):
    return SimpleNamespace(answers=answers, answer_type=answer_type, question_type=question_type)


def accuracy(prediction, answers):
    return score_answers({1: prediction}, {1: truth(answers)}).accuracy


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        (" The\tRed  Ball.\n", "red ball"),
        ("Two", "2"),
        ("none", "0"),
        ("eleven", "eleven"),
        ("dont", "don't"),
        ("couldnt've", "couldn't've"),
        ("its", "its"),
        ("im", "im"),
        ("man's", "man's"),
        ("t-shirt", "t shirt"),
        ("t-shirt - red", "tshirt red"),
        ("1,000 t-shirts", "1000 tshirts"),
        ("red,white", "red white"),
        ("2.5", "2.5"),
        ("5.", "5"),
        ("10:30 a.m.", "10:30 am"),
    ],
)
def test_normalisation(text, normal):
    assert normalize_answer(text) == normal


@pytest.mark.parametrize("matches", range(11))
def test_accuracy_is_the_mean_over_leaving_one_annotator_out(matches):
    answers = ["red"] * matches + ["blue"] * (10 - matches)
    each = [min(1, (answers[:out] + answers[out + 1 :]).count("red") / 3) for out in range(10)]
    assert accuracy("red", answers) == pytest.approx(10 * sum(each))


def test_answers_are_normalised_only_where_the_ten_disagree():
    assert accuracy("Two.", ["2", "two", "a 2"] + ["3"] * 7) == pytest.approx(90)
    assert accuracy("two", ["2"] * 10) == 0
    assert accuracy(" 2\n", ["2"] * 10) == 100


@pytest.mark.parametrize(
    ("prediction", "answers", "expected"),
    [
        ("Two dogs.", ["2 dogs"], 100),
        ("cat", ["dog"], 0),
        ("sofa", ["couch", "couch", "the sofa"], 100),
        ("a", ["A"], 100),
        ("", ["A"], 0),
    ],
)
def test_a_few_answers_are_a_list_of_right_ones(prediction, answers, expected):
    assert accuracy(prediction, answers) == expected


def test_soft_scores_pool_spellings_and_keep_them():
    assert soft_scores(["2", "two", "3"] + ["4"] * 7) == {"2": 0.6, "two": 0.6, "3": 0.3, "4": 1}
    assert soft_scores(["t-shirt"] * 10) == {"t-shirt": 1}
    assert soft_scores(["dog"]) == {"dog": 1}


def test_scores_by_type():
    truths = {1: truth(["yes"], "yes/no", "is"), 2: truth(["no"], "yes/no", "are"), 3: truth(["2"]), 4: truth(["3"])}
    scores = score_answers({1: "yes", 2: "yes", 3: "2"}, truths)
    assert scores.accuracy == pytest.approx(200 / 3)
    assert scores.by_answer_type == {"yes/no": 50}
    assert scores.by_question_type == {"are": 0, "is": 100}
    assert scores.per_question == {1: 100, 2: 0, 3: 100}


def test_a_question_without_answers_is_named():
    with pytest.raises(UserError, match="for 1, 2;"):
        score_answers({1: "yes", 2: "no"}, {1: truth([])})
