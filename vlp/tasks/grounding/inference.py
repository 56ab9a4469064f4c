"""Boxes for phrases, and phrases for boxes."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from vlp.tasks.grounding.samples import box_tokens
from vlp.tasks.locations.tokens import BOX, TIMED_BOX
from vlp.data.media.sources import Clip, Media, by_suffix, present, size_of
from vlp.data.records import Box
from vlp.data.text.sequences import longest_prompt
from vlp.data.media.tensors import VisualFeatures
from vlp.errors import UserError
from vlp.metrics.grounding import iou
from vlp.generation.programs import follow
from vlp.tasks.locations.decoding import Placed, Wanted

if TYPE_CHECKING:
    from vlp.pretrained.model import Model

_WORD = re.compile(r"\w+(?:-\w+)*|['’]\w+|[^\w\s]")  # as the data sets split their captions
_SAME_REGION = 0.7  # the IoU from which a region repeats an earlier one


class Region(NamedTuple):
    phrase: str
    box: Box  # left, top, right and bottom, in the pixels of the upright picture
    confidence: float
    time: float | None = None  # in a clip, the second at which the box is there
    span: tuple[int, int] | None = None  # where the phrase stands in its sentence, in characters

    def as_record(self) -> dict[str, Any]:
        record = {"phrase": self.phrase, "box": [round(edge, 3) for edge in self.box]}
        more = {"confidence": round(self.confidence, 6), "time": self.time and round(self.time, 3), "span": self.span}
        return record | {name: value for name, value in more.items() if value is not None}


class Canvas(NamedTuple):
    """What the model's shares of a picture are shares of."""

    width: int = 1
    height: int = 1
    duration: float | None = None

    @classmethod
    def of(cls, media: Media) -> "Canvas":
        shown = present(by_suffix(media))
        return cls(*size_of(shown), shown.duration if isinstance(shown, Clip) else None)

    def scaled(self, region: Region) -> Region:
        left, top, right, bottom = region.box
        time = None if self.duration is None or region.time is None else region.time * self.duration
        return region._replace(
            box=(left * self.width, top * self.height, right * self.width, bottom * self.height), time=time
        )

    def shares(self, box: Sequence[float]) -> Box:
        if len(box) == 4:
            left, top, right, bottom = (
                min(1, max(0, edge / side)) for edge, side in zip(box, self[:2] * 2, strict=True)
            )
            if left < right and top < bottom:
                return left, top, right, bottom
        raise UserError(f"a box is left,top,right,bottom inside the picture's {self.width} × {self.height}, not {box}")


def words_of(sentence: str) -> list[re.Match[str]]:
    return list(_WORD.finditer(sentence))


class Grounder:
    """Works on batches, and in shares of the picture and the clip."""

    def __init__(self, model: "Model") -> None:
        self._model, self._scripts = model, model.scripts([BOX, TIMED_BOX], "place boxes", "ground")

    def check_length(self, sentence: str) -> None:
        """Refuse a sentence that leaves the model no room for boxes."""
        most = longest_prompt(self._scripts.positions)
        if sum(map(len, self._tokens([word[0] for word in words_of(sentence)]))) > most:
            raise UserError(f"a sentence to ground may have at most {most} tokens")

    def phrases(self, visual: VisualFeatures, sentences: Sequence[Sequence[str]]) -> list[list[list[Region]]]:
        """For each image and each of its sentences, the phrases that the model can find."""
        split = [[words_of(sentence) for sentence in own] for own in sentences]
        found = self.place(visual, [[([word[0] for word in words], None) for words in own] for own in split])
        return [
            [[_region(words, *pair) for pair in pairs] for words, pairs in zip(*image, strict=True)]
            for image in zip(split, found, strict=True)
        ]

    def place(
        self, visual: VisualFeatures, sentences: Sequence[Sequence[tuple[Sequence[str], Sequence[Wanted] | None]]]
    ) -> list[list[list[tuple[Wanted, Placed]]]]:
        """The same for sentences as words, each with the phrases to find or None."""
        scripts = [[self._scripts.phrases(self._tokens(words), wanted) for words, wanted in own] for own in sentences]
        return follow(self._model.network, visual, scripts)

    def regions(self, visual: VisualFeatures) -> list[list[Region]]:
        scripts = [[self._scripts.regions()] for _ in visual.features]
        return [self._distinct(found) for (found,) in follow(self._model.network, visual, scripts)]

    def names(self, visual: VisualFeatures, boxes: Sequence[Box], time: float | None) -> list[Region]:
        """A phrase for each box of one image."""
        scripts = [self._scripts.name(box_tokens(self._scripts.marks, box, time)) for box in boxes]
        (named,) = follow(self._model.network, visual, [scripts])
        decode = self._model.tokenizer.decode
        return [Region(decode(tokens), box, sure, time) for box, (tokens, sure) in zip(boxes, named, strict=True)]

    def _tokens(self, words: Sequence[str]) -> list[list[int]]:
        return list(map(self._model.tokenizer.word, words))

    def _distinct(self, found: list[tuple[list[int], Placed]]) -> list[Region]:
        kept: list[Region] = []
        for tokens, (box, time, sure) in found:
            if all(iou(box, earlier.box) < _SAME_REGION for earlier in kept):
                kept.append(Region(self._model.tokenizer.decode(tokens), box, sure, time))
        return kept


def _region(words: list[re.Match[str]], phrase: Wanted, placed: Placed) -> Region:
    start, stop = words[phrase.start].start(), words[phrase.stop - 1].end()
    return Region(words[0].string[start:stop], placed.box, placed.confidence, placed.time, (start, stop))
