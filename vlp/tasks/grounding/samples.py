"""What is learned from phrases with boxes: where each phrase is, and what to call each box."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from vlp.tasks.locations.tokens import TIMED_BOX, TaskToken, LocationTokens
from vlp.data.media.sources import Deferred, present
from vlp.data.records import Box, Grounded, Phrase
from vlp.data.text.sequences import TokenSequence, prompted_sequence, causal_sequence, truncated
from vlp.data.sample import Sample
from vlp.data.text.tokenizer import Tokenizer
from vlp.data.media.processor import ImageProcessor, random_crop
from vlp.data.media.tensors import Pixels, even_times
from vlp.errors import BadSample

_LEAST_IN_VIEW = 0.5  # of a box's area


def randomly_cropped(sample: Sample, random: np.random.Generator, image_processor: ImageProcessor) -> Sample:
    """The boxes move with the crop. A phrase that is mostly cut off loses its box."""
    crop = random_crop(random)

    def moved(caption: Grounded) -> Grounded:
        phrases = ((phrase, _within(phrase.box, crop)) for phrase in caption.phrases)
        return caption._replace(phrases=tuple(phrase._replace(boxes=(box,)) for phrase, box in phrases if box))

    def view() -> Pixels:
        return image_processor.pixels(present(sample.media), even_times(image_processor.frames), crop)

    return Sample(sample.key, Deferred(view), tuple(map(moved, sample.texts)))


def _within(box: Box, crop: Box) -> Box | None:
    corner, size = np.array(crop[:2]), np.subtract(crop[2:], crop[:2])
    corners = (np.reshape(box, (2, 2)) - corner) / size
    kept = corners.clip(0, 1)
    in_view = np.diff(kept, axis=0).prod() >= _LEAST_IN_VIEW * np.diff(corners, axis=0).prod()
    return tuple(kept.flatten().tolist()) if in_view else None


def box_tokens(marks: LocationTokens, box: Box, time: float | None) -> list[int]:
    left, top, right, bottom = box
    return marks.encode([0.5 if time is None else time] * (marks.axes == TIMED_BOX) + [left, right, top, bottom])


@dataclass(frozen=True)
class GroundingProcessor:
    """A caption goes on with each of its phrases and that phrase's box. One more sentence has boxes first.

    The caption itself stays plain, so it is searched and steered as usual, and every box knows the whole of it.
    """

    tokenizer: Tokenizer
    marks: LocationTokens
    max_tokens: int  # of a caption
    positions: int  # of all that follows from it
    per_image: int

    def __call__(self, captions: Sequence[Grounded], random: np.random.Generator) -> list[TokenSequence]:
        if not (captions := [caption for caption in captions if caption.words]):
            raise BadSample("it has no caption")
        chosen = [captions[number] for number in random.permutation(len(captions))[: self.per_image]]
        return [*map(self._grounded, chosen), *self._regions(captions, random)]

    def _grounded(self, caption: Grounded) -> TokenSequence:
        specials, words = self.tokenizer.specials, self._words(caption.words)
        plain = causal_sequence(specials.start, [*words, specials.end])
        if not caption.phrases:  # nobody may have looked for its boxes
            return truncated(plain, self.max_tokens)
        pairs = (self._words(caption.words[one.start : one.stop]) + self._box(one) for one in caption.phrases)
        rest = causal_sequence(self.marks.cue(TaskToken.PHRASES), [*chain.from_iterable(pairs), specials.end])
        whole = TokenSequence(plain.tokens + rest.tokens, plain.targets + rest.targets)
        return truncated(whole, self.positions if len(words) < self.max_tokens else self.max_tokens)

    def _regions(self, captions: Sequence[Grounded], random: np.random.Generator) -> list[TokenSequence]:
        """In random order, so that any box may come first, as a user's does."""
        names = defaultdict(list)
        for caption in captions:
            for phrase in caption.phrases:
                names[tuple(self._box(phrase))].append(caption.words[phrase.start : phrase.stop])
        regions = [[*box, *self._words(said[random.integers(len(said))])] for box, said in names.items()]
        tokens = [token for number in random.permutation(len(regions)) for token in regions[number]]
        specials = self.tokenizer.specials
        sentence = prompted_sequence([specials.start, self.marks.cue(TaskToken.REGIONS)], [*tokens, specials.end])
        return [truncated(sentence, self.positions)] if regions else []

    def _words(self, words: Sequence[str]) -> list[int]:
        return self.tokenizer.caption(" ".join(words))

    def _box(self, phrase: Phrase) -> list[int]:
        return box_tokens(self.marks, phrase.box, phrase.time)
