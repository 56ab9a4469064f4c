"""What is learned from a window of a long video: where its events are, and what to say of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from vlp.tasks.events.frames import VideoFrames, spread
from vlp.tasks.locations.tokens import TaskToken, LocationTokens
from vlp.data.media.sources import Deferred
from vlp.data.records import VideoEvents
from vlp.data.text.sequences import TokenSequence, prompted_sequence, truncated
from vlp.data.sample import Sample
from vlp.data.text.tokenizer import Tokenizer
from vlp.data.media.processor import WHOLE, ImageProcessor, random_crop

_MOST_EARLIER = 3  # sentences of the paragraph that the next one is written knowing


class Told(NamedTuple):
    first: int  # boundaries in the window
    last: int
    sentence: str
    earlier: tuple[str, ...]  # the video's sentences before it, as many as can matter


class Window(NamedTuple):
    length: int  # how many of its frames are inside the video
    spans: list[tuple[int, int]]
    told: list[Told]  # the events of which enough is in view


def random_window(sample: Sample, random: np.random.Generator, image_processor: ImageProcessor, fps: float, augment: bool) -> Sample:
    """A window of `viewer.frames` frames, with the events of one of the video's annotators."""
    story: VideoEvents = sample.texts[random.integers(len(sample.texts))]
    footage, size = VideoFrames(sample.media, story.duration, fps), image_processor.frames
    latest = max(0, len(footage) - size)
    first = int(np.clip(random.integers(-size // 4, latest + size // 4 + 1), 0, latest))  # or the ends would be rare
    spans, told = set(), []
    for number, event in enumerate(story.events):
        start, end = (boundary - first for boundary in footage.boundaries(event.start, event.end))
        if (shown := min(end, size) - max(start, 0)) > 0:
            spans.add(span := (max(start, 0), min(end, size)))
            if shown >= 0.6 * min(end - start, size):
                earlier = tuple(one.sentence for one in story.events[max(0, number - _MOST_EARLIER) : number])
                told.append(Told(*span, event.sentence, earlier))
    frames = partial(footage.take, range(first, first + size), image_processor, random_crop(random) if augment else WHOLE)
    return Sample(sample.key, Deferred(frames), (Window(min(size, len(footage)), sorted(spans), told),))


def paragraph_prompt(tokenizer: Tokenizer, marks: LocationTokens, earlier: Sequence[str], most: int) -> list[int]:
    """The end of the paragraph so far, in `most` tokens. A first sentence has none, and so is a plain caption."""
    cue = marks.cue(TaskToken.GO_ON)
    tokens = [token for sentence in earlier[-_MOST_EARLIER:] for token in (*tokenizer.caption(sentence), cue)]
    return tokens[max(0, len(tokens) - most) :]


@dataclass(frozen=True)
class EventProcessor:
    """One sentence of all the window's starts and ends, and one for each of a few events, on its own frames."""

    tokenizer: Tokenizer
    marks: LocationTokens
    max_tokens: int
    frames: int  # of an event
    per_window: int
    positions: int = 256  # for a sentence and the paragraph before it together

    def __call__(self, windows: Sequence[Window], random: np.random.Generator) -> list[TokenSequence]:
        (window,), marks, specials = windows, self.marks, self.tokenizer.specials
        edges = [marks.edge(edge)[at] for span in window.spans[: marks.bins] for edge, at in enumerate(span)]
        chosen = [window.told[number] for number in random.permutation(len(window.told))[: self.per_window]]
        finding = prompted_sequence([specials.start, marks.cue(TaskToken.EVENTS)], [*edges, specials.end])
        return [finding, *(self._described(told, random) for told in chosen)]

    def _described(self, told: Told, random: np.random.Generator) -> TokenSequence:
        specials = self.tokenizer.specials
        words = [*self.tokenizer.caption(told.sentence), specials.end]
        room = min(self.max_tokens, self.positions - min(len(words), self.max_tokens))  # The sentence comes first.
        prompt = paragraph_prompt(self.tokenizer, self.marks, told.earlier, room)
        sentence = truncated(prompted_sequence([specials.start, *prompt], words), len(prompt) + self.max_tokens)
        return sentence._replace(frames=spread(told.first, told.last, self.frames, random))
