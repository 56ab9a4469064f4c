"""What the model is shown of a caption, and what it must predict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import mode
from typing import NamedTuple

import numpy as np

from vlp.data.records import Borrowed, Question, style_of
from vlp.data.text.cleaning import clean, word_pattern
from vlp.data.text.tokenizer import MAX_CHARACTERS, Tokenizer
from vlp.errors import BadSample

IGNORE_INDEX = -1
BLANKED_SHARE = 0.15
USUAL_ANSWER_LENGTH = 24  # tokens


class TokenSequence(NamedTuple):
    tokens: list[int]
    targets: list[int]  # for each token, what its position predicts, or NO_TARGET
    bidirectional: bool = False
    weights: list[float] | None = None  # of each token's target; None is 1
    frames: tuple[int, ...] = ()  # of its clip, where it is about only some
    truncated_tokens: int = 0  # how many were cut off to fit a length limit


def truncated(sentence: TokenSequence, length: int) -> TokenSequence:
    """Keep the first `length` positions, and count the rest.

    A sentence that is cut loses its end token, or the model would learn to stop in mid-sentence.
    """
    return sentence._replace(
        tokens=sentence.tokens[:length],
        targets=sentence.targets[:length],
        weights=sentence.weights and sentence.weights[:length],
        truncated_tokens=sentence.truncated_tokens + max(0, len(sentence.tokens) - length),
    )


def longest_prompt(positions: int) -> int:
    """Return how many tokens a prompt may have, so that a model with these positions has room to reply."""
    return positions - min(USUAL_ANSWER_LENGTH, positions // 2)


def causal_sequence(start: int, targets: list[int]) -> TokenSequence:
    """Each position predicts the next token."""
    return TokenSequence([start, *targets[:-1]], targets)


def prompted_sequence(prompt: list[int], targets: list[int]) -> TokenSequence:
    """The same, after tokens that are only read. The first of those is the start token."""
    return TokenSequence([*prompt, *targets[:-1]], [IGNORE_INDEX] * (len(prompt) - 1) + targets)


def as_a_whole(tokenizer: Tokenizer, text: str, max_tokens: int) -> TokenSequence:
    """A text to embed."""
    return truncated(_marked([tokenizer.specials.start, *tokenizer.caption(text)]), max_tokens)


def _marked(tokens: list[int]) -> TokenSequence:
    """Its one target, at the first token, only marks it for a head that reads whole sentences."""
    return TokenSequence(tokens, [0] + [IGNORE_INDEX] * (len(tokens) - 1), bidirectional=True)


def style_prompt(tokenizer: Tokenizer, style: str | None) -> list[int]:
    """A style is asked for by its name, before the caption. That is never a target, so the model does not write it."""
    return tokenizer.encode(f"{style}:") if style else []


@dataclass(frozen=True)
class CaptionProcessor:
    """Turns an image's captions into sentences to learn from."""

    tokenizer: Tokenizer
    max_tokens: int
    per_image: int | None = None  # of more captions than this, each pass takes a random few
    bidirectional_share: float = 0.0
    emphasis: Mapping[tuple[str, int], float] = field(default_factory=dict)  # the weight of a token in a style

    def __call__(self, captions: Sequence[str], random: np.random.Generator) -> list[TokenSequence]:
        if self.per_image and len(captions) > self.per_image:
            captions = [captions[index] for index in random.permutation(len(captions))[: self.per_image]]
        encoded = [(text, self.tokenizer.caption(text)) for text in captions]
        if not (sentences := [self._sentence(text, words, random) for text, words in encoded if words]):
            raise BadSample("it has no caption")
        return sentences

    def _sentence(self, text: str, words: list[int], random: np.random.Generator) -> TokenSequence:
        specials = self.tokenizer.specials
        tokens = [*words, specials.end]
        if style := style_of(text):
            return truncated(self._styled(tokens, style), self.max_tokens)
        if isinstance(text, Borrowed) and text.labels:
            return truncated(self._labels_only(text), self.max_tokens)
        if random.random() < self.bidirectional_share:
            kept = tokens[: self.max_tokens]
            blanked = self._with_blanks([specials.start, *kept], min(len(words), len(kept)), random)
            return blanked._replace(truncated_tokens=len(tokens) - len(kept))
        return truncated(causal_sequence(specials.start, tokens), self.max_tokens)

    def _styled(self, tokens: list[int], style: str) -> TokenSequence:
        prompt = style_prompt(self.tokenizer, style)
        targets = [*[IGNORE_INDEX] * len(prompt), *tokens]
        weights = [self.emphasis.get((style, target), 1.0) for target in targets]
        return TokenSequence([self.tokenizer.specials.start, *prompt, *tokens][: len(targets)], targets, weights=weights)

    def _labels_only(self, text: Borrowed) -> TokenSequence:
        """The other words only lead up to the labels."""
        tokens, targets = [], []
        for place, part in enumerate(word_pattern(text.labels).split(clean(text[:MAX_CHARACTERS]))[:-1]):
            tokens += (encoded := self.tokenizer.encode(part.strip()))
            targets += encoded if place % 2 else [IGNORE_INDEX] * len(encoded)
        targets = targets or [IGNORE_INDEX]
        return TokenSequence([self.tokenizer.specials.start, *tokens][: len(targets)], targets)

    def _with_blanks(self, tokens: list[int], words: int, random: np.random.Generator) -> TokenSequence:
        """BERT's recipe: of the chosen words, eight in ten are blanked, one is swapped and one is left."""
        targets = [IGNORE_INDEX] * len(tokens)
        for place in 1 + random.permutation(words)[: max(1, round(BLANKED_SHARE * words))]:
            targets[place] = tokens[place]
            fate = random.random()
            if fate < 0.8:
                tokens[place] = self.tokenizer.specials.blank
            elif fate < 0.9:
                tokens[place] = int(random.integers(len(self.tokenizer)))
        return TokenSequence(tokens, targets, bidirectional=True)


@dataclass(frozen=True)
class QuestionProcessor:
    """Turns an image's questions into sentences: to classify as a whole, or to go on from with the answer."""

    tokenizer: Tokenizer
    max_tokens: int
    written: bool
    max_answer_length: int = USUAL_ANSWER_LENGTH
    positions: int | None = None  # for a question and its answer together

    def __call__(self, questions: Sequence[Question], random: np.random.Generator) -> list[TokenSequence]:
        if not self.written:
            return [self.to_classify(question.text) for question in questions]
        return [self._answered(question) for question in questions]

    def prompt(self, question: str) -> list[int]:
        """The question mark is how the decoder knows that the answer begins, so there is always one."""
        return self.to_classify(question).tokens[1:]

    def to_classify(self, question: str) -> TokenSequence:
        words = self.tokenizer.encode(clean(question[:MAX_CHARACTERS]).rstrip("?？ "))
        kept = words[: self.max_tokens - 1]
        sentence = _marked([self.tokenizer.specials.start, *kept, *self.tokenizer.encode("?")[-1:]])
        return sentence._replace(truncated_tokens=len(words) - len(kept))

    def _answered(self, question: Question) -> TokenSequence:
        asked = self.to_classify(question.text)
        answer = [*self.tokenizer.encode(mode(question.answers)), self.tokenizer.specials.end]
        sentence = prompted_sequence(asked.tokens, answer)._replace(truncated_tokens=asked.truncated_tokens)
        length = len(asked.tokens) - 1 + self.max_answer_length
        return truncated(sentence, min(length, self.positions or length))
