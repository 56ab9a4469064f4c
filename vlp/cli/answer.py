"""`vlp answer` answers one question about an image, or a file of questions."""

import argparse
import json
import logging
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from vlp.cli.models import add_model_flags, load_model, print_result
from vlp.cli.parser import Parser, add_column_flags, chosen_columns
from vlp.data.annotations import read_questions
from vlp.data.files import MEDIA_SUFFIXES, Folder
from vlp.data.records import Question
from vlp.data.text.cleaning import one_line
from vlp.errors import BadSample, UserError, some

if TYPE_CHECKING:
    from vlp.pretrained import Answer

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> None:
    parser = Parser(prog="vlp answer", description="Answer a question about an image, or a file of them.")
    parser.add_argument("image", nargs="?", type=Path, metavar="IMAGE")
    parser.add_argument("question", nargs="?", metavar="QUESTION")
    parser.add_argument(
        "--questions", type=Path, metavar="FILE", help="VQA's question file, or a table of image and question"
    )
    parser.add_argument("--images", type=Path, metavar="DIR", help="by default the folder of --questions")
    parser.add_argument(
        "--json", action="store_true", help="print lines of {question_id, answer, confidence, runners_up}"
    )
    add_column_flags(parser, captions=False)
    add_model_flags(parser, required=False)
    flags = parser.parse_intermixed_args(arguments)
    if flags.questions and not flags.image:
        _answer_file(flags)
    elif flags.question and not flags.questions:
        _answer_question(flags)
    else:
        parser.error("give an IMAGE and a QUESTION, or --questions FILE")


def _answer_question(flags: argparse.Namespace) -> None:
    (answer,) = load_model(flags).answer(flags.image, flags.question)
    print_result(_as_json(1, answer) if flags.json else answer.text)
    if not flags.json:
        runners_up = some(f"{text} ({probability:.2f})" for text, probability in answer.runners_up)
        log.info("confidence %.2f; then %s", answer.confidence, runners_up)


def _answer_file(flags: argparse.Namespace) -> None:
    """Answer the questions image by image, so that each image is encoded once."""
    folder = Folder(flags.images or flags.questions.parent, MEDIA_SUFFIXES)
    by_file: dict[str, list[Question]] = defaultdict(list)
    for question in read_questions(flags.questions, None, chosen_columns(flags)):
        by_file[question.file].append(question)

    # These import torch, for which a mistake in the file should not wait.
    from vlp.data.media.sources import unreadable
    from vlp.tasks.vqa.inference import stream_answers

    found = folder.find_all(by_file)
    images = {file: path if isinstance(path, Path) else unreadable(str(path)) for file, path in found.items()}
    jobs = ((images[file], [question.text for question in asked]) for file, asked in by_file.items())
    results = stream_answers(load_model(flags), jobs, flags.batch_size)
    failed = 0
    for (file, asked), answers in zip(by_file.items(), results, strict=True):
        if isinstance(answers, BadSample):
            failed += len(asked)
            log.error("skipped %s: %s", file, answers)
            continue
        for question, answer in zip(asked, answers, strict=True):
            print_result(_as_json(question.id, answer) if flags.json else f"{question.id}\t{one_line(answer.text)}")
    if failed:
        raise UserError(f"{failed:,} questions have no answer, because their images could not be read")


def _as_json(question_id: int | str, answer: "Answer") -> str:
    return json.dumps({"question_id": question_id} | answer.as_record())
