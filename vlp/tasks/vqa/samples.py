"""Turning an image's questions into sequences: to classify as a whole, or to go on from with the answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import mode

import numpy as np

from vlp.data.records import Question
from vlp.data.text.chat import ChatTemplate
from vlp.data.text.cleaning import clean
from vlp.data.text.sequences import TokenSequence, longest_prompt, prompted_sequence, truncated, whole_sequence
from vlp.data.text.tokenizer import MAX_CHARACTERS, Tokenizer
from vlp.tasks.bundle import ModelBundle
from vlp.tasks.vqa.head import AnswerHead

MAX_QUESTIONS_AT_ONCE = 32  # A batch is padded to the image with the most questions.


def commonest_answer(question: Question) -> str:
    return mode(question.answers)


def question_texts(question: Question) -> Iterator[str]:
    """Yield the texts that a model reads and writes for a question."""
    yield question.text
    yield commonest_answer(question)


@dataclass(frozen=True)
class QuestionProcessor:
    tokenizer: Tokenizer
    writes_answers: bool
    max_question_tokens: int
    max_answer_length: int
    max_positions: int
    chat: ChatTemplate | None = None  # With this, a question is a turn of a chat, and has no start token.

    @classmethod
    def of(cls, model: ModelBundle) -> "QuestionProcessor":
        head = AnswerHead.of(model.network)
        writes, most = not head.answers, head.max_question_tokens
        if writes:
            most = min(most, longest_prompt(model.max_positions))
        return cls(
            model.tokenizer, writes, most, head.max_answer_length, model.max_positions, model.chat if writes else None
        )

    def __call__(self, questions: Sequence[Question], random: np.random.Generator) -> list[TokenSequence]:
        if self.writes_answers:
            return [self._with_answer(question) for question in questions]
        return [self.encode(question.text) for question in questions]

    def encode(self, question: str) -> TokenSequence:
        """Return the question alone. It always ends in a question mark, which tells the model to answer."""
        if self.chat:
            return self._as_turn(self.chat, question)
        tokens = self.tokenizer.encode(self.tokenizer.caseless(clean(question[:MAX_CHARACTERS]).rstrip("?？ ")))
        kept = tokens[: self.max_question_tokens - 1]
        sequence = whole_sequence([self.tokenizer.specials.start, *kept, self.tokenizer.encode("?")[-1]])
        return replace(sequence, truncated_tokens=len(tokens) - len(kept))

    def _as_turn(self, chat: ChatTemplate, question: str) -> TokenSequence:
        """Return the question as it was typed, with a hint to answer briefly and the tokens that lead to the reply."""
        closing, tokens = chat.turn(chat.spec.answer_hint), chat.plain(question.strip())
        kept = tokens[: max(1, self.max_question_tokens - len(closing))]
        return replace(whole_sequence(kept + closing), truncated_tokens=len(tokens) - len(kept))

    def _with_answer(self, question: Question) -> TokenSequence:
        asked = self.encode(question.text)
        answer = [*self.tokenizer.caption(commonest_answer(question)), self.tokenizer.specials.end]
        sequence = replace(prompted_sequence(asked.tokens, answer), truncated_tokens=asked.truncated_tokens)
        return truncated(sequence, min(len(asked.tokens) - 1 + self.max_answer_length, self.max_positions))
