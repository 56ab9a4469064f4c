"""Length limits that fit the training text, so that a model can write all that it was taught."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from statistics import mode

from vlp.data.records import Grounded, Question, VideoEvents
from vlp.data.shapes.samples import Shapes
from vlp.data.sample import Sample
from vlp.data.text.tokenizer import Tokenizer
from vlp.errors import UserError
from vlp.pretrained import Model
from vlp.generation import Decoding

_SHAPES_MEASURED = 300  # each is drawn when it is read, and they are all alike
_SHAPES_MARGIN = 8  # tokens, for the scenes that were not measured


@dataclass(frozen=True)
class DecodingConfig(Decoding):
    """How captions are written. A saved model keeps these as its defaults.

    Args:
        max_length: The most tokens. By default enough for the longest text that training keeps, and at least 30.
    """

    max_length: int | None = None  # type: ignore[assignment]

    def fitted(self, longest: int, positions: int) -> Decoding:
        """Return these settings with the user's `max_length`, or else with one that holds `longest` tokens."""
        for name in ("min_length", "max_length"):
            if (getattr(self, name) or 0) > positions:
                raise UserError(f"--decoding.{name} must be at most {positions}, the positions that the stack has")
        length = self.max_length or min(positions, max(longest, Decoding.max_length, self.min_length))
        return Decoding(**vars(replace(self, max_length=length)))


def fit_lengths(model: Model, decoding: DecodingConfig, train: Iterable[Sample]) -> None:
    """Let the model write the longest caption, answer and phrase of `train`, each with its end token."""
    margin = 0
    if isinstance(train, Shapes):
        train, margin = list(islice(train, _SHAPES_MEASURED)), _SHAPES_MARGIN
    longest = {"caption": 0, "answer": 0, "phrase": 0}
    for sample in train:
        for kind, text in _written_texts(sample):
            longest[kind] = _longer(longest[kind], text, model.tokenizer)
    caption, answer = (min(longest[kind] + 1 + margin, model.max_tokens) for kind in ("caption", "answer"))
    model.decoding = decoding.fitted(max(caption, answer), model.positions)
    model.max_answer_length = max(answer, Model.max_answer_length)
    model.max_phrase_length = max(min(longest["phrase"], model.positions // 2), Model.max_phrase_length)


def _written_texts(sample: Sample) -> Iterator[tuple[str, str]]:
    """Yield the kind and the words of each text that the model learns to write from this sample."""
    for text in sample.texts:
        match text:
            case str():
                yield "caption", text
            case Question():
                yield "answer", mode(text.answers)
            case VideoEvents():
                yield from (("caption", event.sentence) for event in text.events)
            case Grounded():
                yield "caption", " ".join(text.words)
                yield from (("phrase", " ".join(text.words[phrase.start : phrase.stop])) for phrase in text.phrases)


def _longer(length: int, text: str, tokenizer: Tokenizer) -> int:
    """Return the larger of `length` and the text's tokens. A text with fewer bytes than that need not be tokenised."""
    if len(text.encode(errors="replace")) < length:
        return length
    return max(length, len(tokenizer.caption(text)))
