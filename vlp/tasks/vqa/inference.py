"""Answers for a batch of images. Each image is read once, for all of its questions."""

import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from vlp.data.batch import map_tensors, pack
from vlp.data.media.tensors import Inputs, VisualFeatures
from vlp.errors import UserError
from vlp.generation import Decoding

if TYPE_CHECKING:
    from vlp.pretrained.model import Model

log = logging.getLogger(__name__)

MAX_QUESTIONS_AT_ONCE = 32  # a batch is padded to the image with the most
_CHOICES = 5

Ranked = list[tuple[str, float]]


class Answer(NamedTuple):
    text: str
    confidence: float  # its probability
    runners_up: Ranked  # the next likeliest, with theirs

    def as_record(self) -> dict[str, Any]:
        best, *others = ({"answer": text, "confidence": round(p, 6)} for text, p in [self[:2], *self.runners_up])
        return best | {"runners_up": others}


@torch.no_grad()
def answer_batch(model: "Model", inputs: Inputs, questions: Sequence[Sequence[str]]) -> list[list[Answer]]:
    if model.answers is None:
        raise UserError("this model has not learned to answer questions; finetune it with `vlp finetune vqa`")
    visual, rank = model.see(inputs), _classified if model.answers else _written
    writer = model.question_writer
    if cut := sum(writer.to_classify(question).truncated_tokens > 0 for asked in questions for question in asked):
        log.warning("%d of these questions were cut to the %d tokens that this model reads", cut, writer.max_tokens)
    answers: list[list[Answer]] = [[] for _ in questions]
    for first in range(0, max(map(len, questions)), MAX_QUESTIONS_AT_ONCE):
        rankings = rank(model, visual, [asked[first : first + MAX_QUESTIONS_AT_ONCE] for asked in questions])
        for row, ranked in zip(answers, rankings, strict=True):
            row.extend(Answer(*best, runners_up) for best, *runners_up in ranked)
    return answers


def _classified(model: "Model", visual: VisualFeatures, questions: list[Sequence[str]]) -> list[list[Ranked]]:
    names, writer = model.answers or [], model.question_writer
    text = pack([[writer.to_classify(question) for question in asked] for asked in questions])
    logits = model.unified.answer_logits(visual, map_tensors(lambda tensor: tensor.to(model.device), text))
    probs, classes = logits.softmax(dim=1).topk(min(_CHOICES, len(names)))
    rankings = (
        [(names[number], prob) for number, prob in zip(*row, strict=True)]
        for row in zip(classes.tolist(), probs.tolist(), strict=True)
    )
    return [[next(rankings) for _ in asked] for asked in questions]


def _written(model: "Model", visual: VisualFeatures, questions: list[Sequence[str]]) -> list[list[Ranked]]:
    prompts = [[model.question_writer.prompt(question) for question in asked] for asked in questions]
    results = model.search(visual, Decoding(beam_size=3, max_length=model.max_answer_length, length_penalty=0), prompts)
    if cut := sum(not best.ended for groups in results for best, *_ in groups):
        log.warning("%d of these answers ran into the length limit, and are cut short", cut)
    return [
        [[(model.tokenizer.decode(one.tokens), math.exp(one.log_prob)) for one in found] for found in groups]
        for groups in results
    ]
