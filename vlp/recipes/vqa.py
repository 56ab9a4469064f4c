"""Visual question answering: VQA v2, or a table of one's own."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mode
from typing import Literal

from vlp.data.annotations import Columns, read_questions
from vlp.data.batch import Batch
from vlp.data.entries import Entry, located
from vlp.data.files import IMAGE_SUFFIXES
from vlp.data.records import Question, Split
from vlp.data.shapes.questions import questioned_scene
from vlp.data.shapes.samples import shapes_splits
from vlp.data.sample import ListSource, Sample
from vlp.data.splits import Splits
from vlp.errors import UserError, some
from vlp.metrics.vqa import VqaScores, score_answers
from vlp.tasks.vqa.objective import AnswerClassification
from vlp.objectives.language_modelling import LanguageModelling
from vlp.pretrained import Model
from vlp.tasks.vqa.inference import MAX_QUESTIONS_AT_ONCE, answer_batch
from vlp.tasks.evaluation import ScoredPrediction, EvalResult, EvalContext
from vlp.recipes.finetune import FinetuneConfig, Lesson, Recipe, limit_words
from vlp.data.config import FinetuneData
from vlp.settings import at_least, may_change_on_resume

log = logging.getLogger(__name__)


@dataclass
class Data(FinetuneData):
    """The data.

    Args:
        questions: VQA's question file, whose answers are in --data.annotations; or a table of image, question, answer.
        val_questions: The same for validation.
        test_questions: The same for the test, which need have no answers.
        images: The folder with all the images, in subfolders or not; by default the questions' own. Or stored region
            features: a folder of .npz files, or the bottom-up TSV.
        file_column: In a table, the column that names the images. By default it is found by its name.
    """

    questions: Path | None = may_change_on_resume(None)
    val_questions: Path | None = may_change_on_resume(None)
    test_questions: Path | None = may_change_on_resume(None)
    images: Path | None = may_change_on_resume(None)
    file_column: str | None = may_change_on_resume(None)

    @property
    def named(self) -> object | None:
        return self.questions or self.annotations

    def entries(self, training: bool) -> dict[Split, list[Entry]]:
        files: dict[Split, tuple[Path | None, Path | None]] = {
            "train": (self.questions, self.annotations),
            "val": (self.val_questions, self.val_annotations),
            "test": (self.test_questions, self.test_annotations),
        }
        return {split: self._entries(*pair, split, training) for split, pair in files.items() if any(pair)}

    def shapes(self) -> Splits:
        return shapes_splits(self.scenes, questioned_scene)

    def _entries(
        self, questions: Path | None, annotations: Path | None, named_as: Split, training: bool
    ) -> list[Entry]:
        columns = Columns(self.file_column, flag_prefix="--data.")
        every, by_image = read_questions(questions, annotations, columns, self.rules), defaultdict(list)
        if not any(question.text for question in every):
            raise UserError(f"{annotations} has answers but no questions; name the question file too")
        unanswered = {one.id for one in every if training and not one.answers and (one.split or named_as) != "test"}
        if unanswered:
            log.warning("left out questions with no answer: %s", some(unanswered))
        for question in every:
            if question.id not in unanswered:
                by_image[question.file, question.split].append(question)
        records = [
            (file, file, tuple(asked[first : first + MAX_QUESTIONS_AT_ONCE]), split)
            for (file, split), asked in by_image.items()
            for first in range(0, len(asked), MAX_QUESTIONS_AT_ONCE)
        ]
        return located(records, self.images or Path(questions or annotations or "").parent, IMAGE_SUFFIXES, self.rules)


@dataclass
class Config(FinetuneConfig):
    """Finetune a model to answer questions about images.

    Args:
        objective: Choose among the commonest answers, or write the answer, in any words.
        answers: How many of the commonest answers the classifier chooses among.
    """

    output: Path = may_change_on_resume(Path("runs/vqa"))
    data: Data = field(default_factory=Data)
    objective: Literal["classify", "write"] = "classify"
    answers: int = 3129

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(2, "--", self, "answers")


def _prepare(model: Model, train: Sequence[Sample], config: Config) -> None:
    model.keep_only(answers=True)
    counts = Counter(mode(question.answers) for sample in train for question in sample.texts)
    if config.objective == "write":
        model.learn_answers({})
        limit_words(model, config, map(model.tokenizer.encode, counts.elements()))
    else:
        model.learn_answers(dict(counts.most_common(config.answers)))


def _lesson(model: Model, train: Sequence[Sample], config: Config) -> Lesson:
    objective = AnswerClassification(model.unified, model.answers) if model.answers else LanguageModelling(model.network)
    return Lesson(objective, model.question_writer, ListSource(train, config.seed), model.image_processor)


def _evaluate(context: EvalContext, samples: Sequence[Sample]) -> EvalResult:
    answered = _answer(context, samples)
    scores = _score(answered)
    marked = [
        ScoredPrediction(
            place,
            text,
            asked.answers,
            scores.per_question.get(asked.id) if scores else None,
            asked.text,
        )
        for place, asked, text in answered
    ]
    records = _server_records(samples, {asked.id: text for _, asked, text in answered})
    if not scores:
        return EvalResult(marked, records, {})
    figures = {"accuracy": scores.accuracy}
    if context.final and len(samples) > 1 and (guessed := _score(_answer(context, _with_wrong_images(samples)))):
        figures["accuracy_with_wrong_image"] = guessed.accuracy
    figures |= {f"answer type: {kind}": score for kind, score in scores.by_answer_type.items() if context.final}
    figures |= {f"question type: {kind}": score for kind, score in scores.by_question_type.items() if context.final}
    return EvalResult(marked, records, figures)


def _server_records(samples: Sequence[Sample], answers: dict[int | str, str]) -> list[dict[str, int | str]]:
    """Return a record for every question, as the server demands. One about an unreadable image has an empty answer."""
    ids = (question.id for sample in samples for question in sample.texts)
    return [{"question_id": question_id, "answer": answers.get(question_id, "")} for question_id in ids]


def _answer(context: EvalContext, samples: Sequence[Sample]) -> list[tuple[int, Question, str]]:
    def predict(batch: Batch) -> list[list[tuple[Question, str]]]:
        answers = answer_batch(context.model, batch.inputs, [[one.text for one in asked] for asked in batch.texts])
        return [
            [(one, answer.text) for one, answer in zip(*row, strict=True)]
            for row in zip(batch.texts, answers, strict=True)
        ]

    return [(place, *pair) for place, pairs in context.predict(samples, predict).items() for pair in pairs]


def _score(answered: list[tuple[int, Question, str]]) -> VqaScores | None:
    truths = {asked.id: asked for _, asked, _ in answered if asked.answers}
    predictions = {asked.id: text for _, asked, text in answered if asked.answers}
    return score_answers(predictions, truths) if truths else None


def _with_wrong_images(samples: Sequence[Sample]) -> list[Sample]:
    """What a model still gets right with these, it guesses from the words."""
    return [sample._replace(media=samples[place - len(samples) // 2].media) for place, sample in enumerate(samples)]


RECIPE = Recipe("Visual question answering", "accuracy", _prepare, _lesson, _evaluate)
