"""VQA accuracy (Antol et al. 2015), by the rules of the official evaluation script."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean
from typing import Generic, Protocol, TypeVar

from vlp.errors import UserError, some

Id = TypeVar("Id", bound=Hashable)

ENOUGH_PEOPLE = 3  # An answer is wholly right if this many people gave it.
LONGEST_LIST = 7  # More answers than this are a poll, even if no two are the same.

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_ARTICLES = frozenset({"a", "an", "the"})
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
_DIGITS = {"none": "0"} | {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
_CONTRACTIONS = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd he'd've
    he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've needn't not've
    o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd've somebody'll somebody's
    someone'd someone'd've someone'll someone's something'd something'd've something'll that's there'd there'd've
    there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll what're what's
    what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't would've
    wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've
"""
# A contraction gets one missing apostrophe back. The official table has "somebody'd" the other way round.
_RESPELLED = {"somebody'd": "somebodyd"} | {
    word[:place] + word[place + 1 :]: word
    for word in _CONTRACTIONS.split()
    for place, character in enumerate(word)
    if character == "'"
}


class Truth(Protocol):
    """What people answered to one question. It may also have `blanks`, the number of people who gave no answer."""

    @property
    def answers(self) -> Sequence[str]: ...
    @property
    def answer_type(self) -> str | None: ...
    @property
    def question_type(self) -> str | None: ...


@dataclass(frozen=True)
class VqaScores(Generic[Id]):
    """Accuracies × 100. A question with no type is in no group."""

    accuracy: float
    by_answer_type: dict[str, float]
    by_question_type: dict[str, float]
    per_question: dict[Id, float]


def score_answers(predictions: Mapping[Id, str], truths: Mapping[Id, Truth]) -> VqaScores[Id]:
    """Score raw answers. Only the predicted questions count."""
    if not predictions:
        raise UserError("there are no answers to score")
    if unmatched := [id_ for id_ in predictions if id_ not in truths or not truths[id_].answers]:
        raise UserError(f"there are no true answers for {some(unmatched)}; score only questions that have some")
    scores = {
        id_: 100 * _accuracy(answer, truths[id_].answers, getattr(truths[id_], "blanks", 0))
        for id_, answer in predictions.items()
    }
    return VqaScores(
        accuracy=fmean(scores.values()),
        by_answer_type=_group_means((truths[id_].answer_type, score) for id_, score in scores.items()),
        by_question_type=_group_means((truths[id_].question_type, score) for id_, score in scores.items()),
        per_question=scores,
    )


def soft_scores(answers: Sequence[str], blanks: int = 0) -> dict[str, float]:
    """Return what each distinct answer, spelled as given, would score as the prediction, from 0 to 1."""
    return {answer: _accuracy(answer, answers, blanks) for answer in dict.fromkeys(answers)}


@lru_cache(maxsize=1 << 17)
def normalize_answer(text: str) -> str:
    """Return an answer as the official script compares it.

    That is in lower case, with no punctuation or articles, digits for number words, and apostrophes in contractions.
    """
    words = (_DIGITS.get(word, word) for word in _without_punctuation(_trimmed(text)).lower().split())
    return " ".join(_RESPELLED.get(word, word) for word in words if word not in _ARTICLES)


def _accuracy(prediction: str, answers: Sequence[str], blanks: int) -> float:
    """Return the mean of min(1, matches / 3) over the ways to leave out one person. `blanks` people gave no answer."""
    distinct = len(set(map(_trimmed, answers)))
    if not blanks and _lists_right_answers(len(answers), distinct):
        return float(_normal_but_not_empty(prediction) in map(_normal_but_not_empty, answers))
    unanimous = distinct == 1 and not blanks
    spell = _trimmed if unanimous else normalize_answer  # Officially, "Yes" is wrong where all ten said "yes".
    people = len(answers) + blanks
    matches = list(map(spell, answers)).count(spell(prediction))
    # The person who is left out either gave the predicted answer or did not.
    without_a_match = matches * min(matches - 1, ENOUGH_PEOPLE)
    without_another = (people - matches) * min(matches, ENOUGH_PEOPLE)
    return (without_a_match + without_another) / (ENOUGH_PEOPLE * people)


def _lists_right_answers(count: int, distinct: int) -> bool:
    """Tell a list of right answers from a poll: it is too short for any answer to score 100, or has no repeats."""
    return count <= ENOUGH_PEOPLE or distinct == count <= LONGEST_LIST


def _trimmed(text: str) -> str:
    return text.replace("\n", " ").replace("\t", " ").strip()


def _normal_but_not_empty(text: str) -> str:
    """Normalise an answer, but keep one that would vanish, so that the option "A" differs from a blank."""
    return normalize_answer(text) or _trimmed(text).lower().removesuffix(".")


def _without_punctuation(text: str) -> str:
    """Replace punctuation by spaces, and drop each full stop that is no decimal point.

    A punctuation mark vanishes instead if it stands beside a space somewhere, or if the text has a number like 1,000.
    """
    has_thousands = re.search(r"\d,\d", text)
    replacements = {
        ord(mark): "" if has_thousands or f"{mark} " in text or f" {mark}" in text else " " for mark in _PUNCTUATION
    }
    return re.sub(r"\.(?!\d)", "", text.translate(replacements))


def _group_means(scores: Iterable[tuple[str | None, float]]) -> dict[str, float]:
    groups = defaultdict(list)
    for group, score in scores:
        if group is not None:
            groups[group].append(score)
    return {group: fmean(groups[group]) for group in sorted(groups)}
