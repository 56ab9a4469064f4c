"""Turning captions whose phrases have boxes into sequences that teach where each phrase is and what each box is."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from vlp.data.media.processor import ImageProcessor, random_crop
from vlp.data.media.sources import Deferred, present
from vlp.data.media.tensors import Pixels, even_times
from vlp.data.records import Box, Grounded, Phrase
from vlp.data.sample import Sample
from vlp.data.text.cleaning import clean
from vlp.data.text.sequences import TokenSequence, causal_sequence, prompted_sequence, truncated
from vlp.data.text.tokenizer import Tokenizer
from vlp.errors import BadSample
from vlp.tasks.locations.tokens import TIMED_BOX, LocationTokens, TaskToken

_LEAST_IN_VIEW = 0.5  # A box survives a crop if this share of its area does.


def plain_text(caption: Grounded) -> str:
    return clean(" ".join(caption.words))


def grounded_texts(caption: Grounded) -> Iterator[str]:
    """Yield the text that a model writes for a grounded caption."""
    yield plain_text(caption)


def phrase_texts(caption: Grounded) -> Iterator[str]:
    return (" ".join(caption.words[phrase.start : phrase.stop]) for phrase in caption.phrases)


def box_tokens(tokens: LocationTokens, box: Box, time: float | None) -> list[int]:
    left, top, right, bottom = box
    if tokens.axes == TIMED_BOX:
        return tokens.encode([0.5 if time is None else time, left, right, top, bottom])
    return tokens.encode([left, right, top, bottom])


def randomly_cropped(sample: Sample, random: np.random.Generator, image_processor: ImageProcessor) -> Sample:
    """Crop a sample, and move its boxes with the crop. A phrase that is mostly cut off loses its box."""
    crop = random_crop(random)

    def moved(caption: Grounded) -> Grounded:
        in_crop = ((phrase, _within(phrase.box, crop)) for phrase in caption.phrases)
        return caption._replace(phrases=tuple(phrase._replace(boxes=(box,)) for phrase, box in in_crop if box))

    def pixels() -> Pixels:
        return image_processor.pixels(present(sample.media), even_times(image_processor.frames), crop)

    return Sample(sample.key, Deferred(pixels), tuple(map(moved, sample.texts)))


def _within(box: Box, crop: Box) -> Box | None:
    """Return the box in shares of the crop, or None if too little of it is inside."""
    origin, size = np.array(crop[:2]), np.subtract(crop[2:], crop[:2])
    corners = (np.reshape(box, (2, 2)) - origin) / size
    inside = corners.clip(0, 1)
    in_view = np.diff(inside, axis=0).prod() >= _LEAST_IN_VIEW * np.diff(corners, axis=0).prod()
    return tuple(inside.flatten().tolist()) if in_view else None


@dataclass(frozen=True)
class GroundingProcessor:
    """Gives a sequence for each caption, and one more that lists the image's regions.

        a dog runs [end] [PHRASES] a dog <box> [end]
        [REGIONS] <box> a dog <box> a ball [end]

    The caption itself stays plain. So it is searched and steered as usual, and every box follows the whole of it.
    """

    tokenizer: Tokenizer
    tokens: LocationTokens
    max_tokens: int  # This limits a caption.
    max_positions: int  # This limits a caption with all that follows it.
    per_image: int

    def __call__(self, captions: Sequence[Grounded], random: np.random.Generator) -> list[TokenSequence]:
        if not (captions := [caption for caption in captions if caption.words]):
            raise BadSample("it has no caption")
        chosen = [captions[number] for number in random.permutation(len(captions))[: self.per_image]]
        return [*map(self._with_boxes, chosen), *self._region_list(captions, random)]

    def _with_boxes(self, caption: Grounded) -> TokenSequence:
        specials, tokens = self.tokenizer.specials, self._encode(caption.words)
        plain = causal_sequence(specials.start, [*tokens, specials.end])
        if not caption.phrases:  # Nobody may have looked for its boxes, so it must not teach that there are none.
            return truncated(plain, self.max_tokens)
        pairs = (
            self._encode(caption.words[phrase.start : phrase.stop]) + self._box(phrase) for phrase in caption.phrases
        )
        boxes = causal_sequence(self.tokens.task(TaskToken.PHRASES), [*chain.from_iterable(pairs), specials.end])
        whole = TokenSequence(plain.tokens + boxes.tokens, plain.targets + boxes.targets)
        return truncated(whole, self.max_positions if len(tokens) < self.max_tokens else self.max_tokens)

    def _region_list(self, captions: Sequence[Grounded], random: np.random.Generator) -> list[TokenSequence]:
        """List each box with one of its phrases. The order is random, since a user may ask about any box first."""
        phrases_of_box = defaultdict(list)
        for caption in captions:
            for phrase in caption.phrases:
                phrases_of_box[tuple(self._box(phrase))].append(caption.words[phrase.start : phrase.stop])
        regions = [
            [*box, *self._encode(phrases[random.integers(len(phrases))])] for box, phrases in phrases_of_box.items()
        ]
        targets = [token for number in random.permutation(len(regions)) for token in regions[number]]
        specials = self.tokenizer.specials
        sequence = prompted_sequence([specials.start, self.tokens.task(TaskToken.REGIONS)], [*targets, specials.end])
        return [truncated(sequence, self.max_positions)] if regions else []

    def _encode(self, words: Sequence[str]) -> list[int]:
        return self.tokenizer.caption(" ".join(words))

    def _box(self, phrase: Phrase) -> list[int]:
        return box_tokens(self.tokens, phrase.box, phrase.time)
