"""Finding boxes for phrases, and phrases for boxes."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from vlp.data.media.sources import Clip, Media, present, size_of
from vlp.data.media.tensors import Inputs, VisualFeatures
from vlp.data.records import Box
from vlp.data.text.sequences import longest_prompt
from vlp.errors import UserError
from vlp.generation.programs import run_programs
from vlp.metrics.grounding import iou
from vlp.tasks.batching import as_media, in_batches, or_raise
from vlp.tasks.bundle import ModelBundle
from vlp.tasks.grounding.head import BoxHead
from vlp.tasks.grounding.programs import BoxPrograms, PhraseSpan, PredictedBox
from vlp.tasks.grounding.samples import box_tokens

_WORD = re.compile(r"\w+(?:-\w+)*|['’]\w+|[^\w\s]")  # This splits a caption as the data sets split theirs.
_SAME_REGION = 0.7  # From this IoU on, a region repeats an earlier one.


class Region(NamedTuple):
    phrase: str
    box: Box  # These are left, top, right and bottom, in the pixels of the upright picture.
    confidence: float
    time: float | None = None  # In a clip, this is the second at which the box is there.
    span: tuple[int, int] | None = None  # These are the characters of its sentence that the phrase takes.

    def as_record(self) -> dict[str, Any]:
        record = {
            "phrase": self.phrase,
            "box": [round(edge, 3) for edge in self.box],
            "confidence": round(self.confidence, 6),
            "time": self.time and round(self.time, 3),
            "span": self.span,
        }
        return {name: value for name, value in record.items() if value is not None}


class Query(NamedTuple):
    """A sentence to ground, with the phrases to find in it. With None, the model chooses them."""

    words: Sequence[str]
    phrases: Sequence[PhraseSpan] | None = None


class Canvas(NamedTuple):
    """The size of a picture and the length of a clip. The model's boxes and times are shares of these."""

    width: int = 1
    height: int = 1
    duration: float | None = None

    @classmethod
    def of(cls, media: Media) -> "Canvas":
        shown = present(as_media(media))
        return cls(*size_of(shown), shown.duration if isinstance(shown, Clip) else None)

    def scaled(self, region: Region) -> Region:
        """Return a region in pixels and seconds."""
        left, top, right, bottom = region.box
        box = (left * self.width, top * self.height, right * self.width, bottom * self.height)
        time = None if self.duration is None or region.time is None else region.time * self.duration
        return region._replace(box=box, time=time)

    def as_shares(self, box: Sequence[float]) -> Box:
        """Return a box of pixels as shares of the picture, or refuse one that has no area inside it."""
        if len(box) == 4:
            sides = (self.width, self.height) * 2
            left, top, right, bottom = (min(1, max(0, edge / side)) for edge, side in zip(box, sides, strict=True))
            if left < right and top < bottom:
                return left, top, right, bottom
        raise UserError(f"a box is left,top,right,bottom inside the picture's {self.width} × {self.height}, not {box}")


def ground_sentence(model: ModelBundle, image: Media, sentence: str) -> list[Region]:
    """Return a box, in pixels, for each phrase of `sentence` that names something to be seen."""
    grounder, most = Grounder(model), longest_prompt(model.max_positions)
    if sum(len(model.tokenizer.word(word[0])) for word in find_words(sentence)) > most:
        raise UserError(f"a sentence to ground may have at most {most} tokens")
    return _regions_of_one(model, image, lambda visual, canvas: grounder.phrases(visual, [[sentence]])[0][0])


def find_regions(
    model: ModelBundle, image: Media, boxes: Sequence[Sequence[float]] | None = None, time: float | None = None
) -> list[Region]:
    """Return the image's regions with a phrase each; or a phrase for each of `boxes`, at this second of a clip."""
    grounder = Grounder(model)

    def find(visual: VisualFeatures, canvas: Canvas) -> list[Region]:
        if boxes is None:
            return grounder.regions(visual)[0]
        moment = 0.5 if time is None or not canvas.duration else min(1, max(0, time / canvas.duration))
        return grounder.names(visual, [canvas.as_shares(box) for box in boxes], moment)

    return _regions_of_one(model, image, find)


def find_words(sentence: str) -> list[re.Match[str]]:
    return list(_WORD.finditer(sentence))


class Grounder:
    """Runs the box programs on batches. Its boxes and times are shares of the picture and of the clip."""

    def __init__(self, model: ModelBundle) -> None:
        head = BoxHead.of(model.network)
        self._tokenizer, self._captioner = model.tokenizer, model.network.captioner()
        self._programs = BoxPrograms(head.tokens, model.vocabulary, model.max_positions, head.max_phrase_length)

    def phrases(self, visual: VisualFeatures, sentences: Sequence[Sequence[str]]) -> list[list[list[Region]]]:
        """Return, for each sentence of each image, the phrases that the model finds in it."""
        words = [[find_words(sentence) for sentence in row] for row in sentences]
        found = self.locate(visual, [[Query([word[0] for word in sentence]) for sentence in row] for row in words])
        return [
            [_regions(sentence, boxes) for sentence, boxes in zip(row, found_row, strict=True)]
            for row, found_row in zip(words, found, strict=True)
        ]

    def locate(
        self, visual: VisualFeatures, queries: Sequence[Sequence[Query]]
    ) -> list[list[list[tuple[PhraseSpan, PredictedBox]]]]:
        """Return, for each query of each image, its phrases with their boxes."""
        programs = [
            [self._programs.phrases(list(map(self._tokenizer.word, query.words)), query.phrases) for query in row]
            for row in queries
        ]
        return run_programs(self._captioner, visual, programs)

    def regions(self, visual: VisualFeatures) -> list[list[Region]]:
        """Return each image's regions, without those that repeat an earlier one."""
        programs = [[self._programs.regions()] for _ in visual.features]
        return [self._distinct(found) for (found,) in run_programs(self._captioner, visual, programs)]

    def names(self, visual: VisualFeatures, boxes: Sequence[Box], time: float | None) -> list[Region]:
        """Return a phrase for each box of one image."""
        programs = [self._programs.name(box_tokens(self._programs.tokens, box, time)) for box in boxes]
        (named,) = run_programs(self._captioner, visual, [programs])
        return [
            Region(self._tokenizer.decode(tokens), box, confidence, time)
            for box, (tokens, confidence) in zip(boxes, named, strict=True)
        ]

    def _distinct(self, found: list[tuple[list[int], PredictedBox]]) -> list[Region]:
        kept: list[Region] = []
        for tokens, (box, time, confidence) in found:
            if all(iou(box, earlier.box) < _SAME_REGION for earlier in kept):
                kept.append(Region(self._tokenizer.decode(tokens), box, confidence, time))
        return kept


def _regions(words: list[re.Match[str]], found: list[tuple[PhraseSpan, PredictedBox]]) -> list[Region]:
    regions = []
    for phrase, (box, time, confidence) in found:
        start, stop = words[phrase.start].start(), words[phrase.stop - 1].end()
        regions.append(Region(words[0].string[start:stop], box, confidence, time, (start, stop)))
    return regions


@torch.no_grad()
def _regions_of_one(
    model: ModelBundle, image: Media, find: Callable[[VisualFeatures, Canvas], list[Region]]
) -> list[Region]:
    """Read one image, and return in pixels the regions that `find` gives."""

    def work(inputs: Inputs, _: list[None]) -> list[list[Region]]:
        canvas = Canvas.of(image)
        return [[canvas.scaled(region) for region in find(model.see(inputs), canvas)]]

    ((_, regions),) = in_batches([(image, None)], model.image_processor, work, batch_size=1)
    return or_raise(regions)
