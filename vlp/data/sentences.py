"""What the model is shown of a caption, and what it must predict."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mode
from typing import NamedTuple

import numpy as np

from vlp.data.samples import Question
from vlp.data.text import clean
from vlp.data.tokenizer import Tokenizer
from vlp.errors import BadSample

NO_TARGET = -1
BLANKED_SHARE = 0.15
MAX_ANSWER_TOKENS = 24
_MAX_CHARACTERS = 5000  # far more than a model reads; spares tokenising a whole page


class Sentence(NamedTuple):
    tokens: list[int]
    targets: list[int]  # for each token, what its position predicts, or NO_TARGET
    bidirectional: bool = False


def left_to_right(start: int, targets: list[int]) -> Sentence:
    """Each position predicts the next token."""
    return Sentence([start, *targets[:-1]], targets)


@dataclass(frozen=True)
class CaptionWriter:
    """Turns an image's captions into sentences to learn from."""

    tokenizer: Tokenizer
    max_tokens: int
    per_image: int | None = None  # of more captions than this, each pass takes a random few
    bidirectional_share: float = 0.0

    def __call__(self, captions: Sequence[str], random: np.random.Generator) -> list[Sentence]:
        if self.per_image and len(captions) > self.per_image:
            captions = [captions[index] for index in random.permutation(len(captions))[: self.per_image]]
        encoded = [words for text in captions if (words := self.tokenizer.encode(clean(text[:_MAX_CHARACTERS])))]
        if not encoded:
            raise BadSample("it has no caption")
        return [self._sentence(words, random) for words in encoded]

    def _sentence(self, words: list[int], random: np.random.Generator) -> Sentence:
        specials = self.tokenizer.specials
        # A caption that is cut short loses its end token, or the model would learn to stop in mid-sentence.
        tokens = [*words, specials.end][: self.max_tokens]
        if random.random() < self.bidirectional_share:
            return self._with_blanks([specials.start, *tokens], min(len(words), len(tokens)), random)
        return left_to_right(specials.start, tokens)

    def _with_blanks(self, tokens: list[int], words: int, random: np.random.Generator) -> Sentence:
        """BERT's recipe: of the chosen words, eight in ten are blanked, one is swapped and one is left."""
        targets = [NO_TARGET] * len(tokens)
        for place in 1 + random.permutation(words)[: max(1, round(BLANKED_SHARE * words))]:
            targets[place] = tokens[place]
            fate = random.random()
            if fate < 0.8:
                tokens[place] = self.tokenizer.specials.blank
            elif fate < 0.9:
                tokens[place] = int(random.integers(len(self.tokenizer)))
        return Sentence(tokens, targets, bidirectional=True)


@dataclass(frozen=True)
class QuestionWriter:
    """Turns an image's questions into sentences: to classify as a whole, or to go on from with the answer."""

    tokenizer: Tokenizer
    max_tokens: int
    written: bool

    def __call__(self, questions: Sequence[Question], random: np.random.Generator) -> list[Sentence]:
        if not self.written:
            return [self.to_classify(question.text) for question in questions]
        return [self._answered(question) for question in questions]

    def prompt(self, question: str) -> list[int]:
        """The question mark is how the decoder knows that the answer begins, so there is always one."""
        words = self.tokenizer.encode(clean(question[:_MAX_CHARACTERS]).rstrip("?？ "))
        return words[: self.max_tokens - 1] + self.tokenizer.encode("?")[-1:]

    def to_classify(self, question: str) -> Sentence:
        """Its one target, which only marks it for the answer head, is at the first token."""
        tokens = [self.tokenizer.specials.start, *self.prompt(question)]
        return Sentence(tokens, [0] + [NO_TARGET] * (len(tokens) - 1), bidirectional=True)

    def _answered(self, question: Question) -> Sentence:
        specials, prompt = self.tokenizer.specials, self.prompt(question.text)
        answer = [*self.tokenizer.encode(mode(question.answers)), specials.end][:MAX_ANSWER_TOKENS]
        return Sentence([specials.start, *prompt, *answer[:-1]], [NO_TARGET] * len(prompt) + answer)
