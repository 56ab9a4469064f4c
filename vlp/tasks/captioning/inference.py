"""Captions for a batch of images, steered or not."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from vlp.data.text.sequences import style_prompt
from vlp.data.media.tensors import Inputs
from vlp.errors import UserError
from vlp.tasks.grounding.inference import Grounder, Region
from vlp.generation import Constraints, Hypothesis
from vlp.generation.diversity import most_different
from vlp.settings import within

if TYPE_CHECKING:
    from vlp.pretrained.model import Model

_SAMPLES_EACH = 4  # for each of several captions


class Caption(NamedTuple):
    text: str
    confidence: float  # the geometric mean of its tokens' probabilities
    regions: Sequence[Region] = ()  # where grounding was asked for
    truncated: bool = False  # whether it ran into the length limit

    def as_record(self, grounded: bool = False) -> dict[str, Any]:
        record = {"caption": self.text, "confidence": round(self.confidence, 6), "truncated": self.truncated}
        return record | {"phrases": [region.as_record() for region in self.regions]} if grounded else record


@dataclass(frozen=True)
class Steering:
    """What one call asks of the captions, beyond the search settings."""

    count: int = 1  # of different captions for each image
    style: str | None = None
    prefix: str = ""
    include: str | Sequence[str] = ()
    exclude: str | Sequence[str] = ()
    seed: int = 0
    ground: bool = False  # give each phrase that names something a box

    def __post_init__(self) -> None:
        within(1, 32, "", self, "count")


class CaptionGenerator:
    """Checks the options once. They are the fields of `Steering`, and those of `Decoding` in place of the model's."""

    def __init__(self, model: "Model", **options: Any) -> None:
        asked = {entry.name: options.pop(entry.name) for entry in fields(Steering) if entry.name in options}
        self._model, self._steering = model, (steering := Steering(**asked))
        include, exclude = _words(steering.include), _words(steering.exclude)
        if include:  # with a mean over the length, a caption would ramble on to dilute an unlikely word
            options.setdefault("length_penalty", 0)
        self._decoding = replace(model.decoding, **options)
        self._prefix = " ".join(steering.prefix.split())
        self._begun = model.tokenizer.encode_known(self._prefix) if self._prefix else []
        self._prompt = style_prompt(model.tokenizer, _known_style(model, steering.style)) + self._begun
        self._grounder = Grounder(model) if steering.ground else None
        self._constraints = None
        if include or exclude:  # The search plans where the words go, so it must know how much room there is.
            room = max(self._decoding.min_length, model.positions - len(self._prompt), 1)
            self._decoding = replace(self._decoding, max_length=min(self._decoding.max_length, room))
            self._constraints = Constraints(model.tokenizer, include, exclude, len(self._prompt) - len(self._begun))
            self._constraints.check(self._prompt, self._decoding)

    @property
    def breadth(self) -> int:
        """About how many times the usual memory an image takes."""
        return self._steering.count * (1 + len(_words(self._steering.include)))

    @torch.no_grad()
    def __call__(self, inputs: Inputs) -> list[list[Caption]]:
        """Each image's captions, the best first. `inputs` is a batch that the viewer has prepared."""
        model, decoding, count = self._model, self._decoding, self._steering.count
        visual = model.see(inputs)
        found: list[dict[str, Hypothesis]] = [{} for _ in inputs[0]]
        searches = [(decoding, 1)]
        if count > 1 and not decoding.sample:  # beams differ by a word or two, but there are always enough
            searches.append((replace(decoding, beam_size=(_SAMPLES_EACH if self._constraints else 1) * count + 1), 1))
        if count > 1 and not self._constraints:
            sampling = decoding if decoding.sample else replace(decoding, sample=True, top_k=20, top_p=0.8)
            searches.append((sampling, _SAMPLES_EACH * count))
        for settings, groups in searches:
            # Seeded by its own content, an image gets the same samples wherever it stands.
            seeds = (
                [self._steering.seed % 2**31 << 32 | _checksum(one) for one in inputs[0]] if settings.sample else None
            )
            results = model.search(visual, settings, [[self._prompt] * groups] * len(found), seeds, self._constraints)
            for own, result in zip(found, results, strict=True):
                for hypothesis in (one for group in result for one in (group if count > 1 else group[:1])):
                    own.setdefault(self._text(hypothesis), hypothesis)
        if not all(found):
            raise UserError("found no caption that meets the constraints; raise max_length or beam_size")
        texts = [most_different(own, count) for own in found]
        regions = self._grounder.phrases(visual, texts) if self._grounder else [[()] * len(own) for own in texts]
        return [
            [Caption(text, own[text].confidence, boxes, not own[text].ended) for text, boxes in zip(*pair, strict=True)]
            for own, *pair in zip(found, texts, regions, strict=True)
        ]

    def _text(self, hypothesis: Hypothesis) -> str:
        decode = self._model.tokenizer.decode
        text, begun = decode(self._begun + hypothesis.tokens), decode(self._begun)
        if text.startswith(begun):  # the vocabulary may lack the prefix's capitals and accents
            text = self._prefix + text.removeprefix(begun)
        return self._constraints.as_typed(text) if self._constraints else text


def _known_style(model: "Model", style: str | None) -> str | None:
    if not style or (name := " ".join(style.lower().split())) == "plain":
        return None
    if name not in model.styles:
        known = f"it knows {', '.join(model.styles)}" if model.styles else "finetune it on captions with a style column"
        raise UserError(f"this model has not learned the style {style!r}; {known}")
    return name


def _words(words: str | Sequence[str]) -> list[str]:
    return [" ".join(word.split()) for word in ([words] if isinstance(words, str) else words) if word.strip()]


def _checksum(values: torch.Tensor) -> int:
    """Of the first frame or part, which is never padding."""
    return zlib.crc32(values[0].contiguous().view(torch.uint8).cpu().numpy().data)
