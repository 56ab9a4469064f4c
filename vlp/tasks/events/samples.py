"""Turning a long video into training samples: a random window, the spans of its events, and their sentences."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlp.data.batch import PackedText, pack
from vlp.data.media.processor import WHOLE, ImageProcessor, random_crop
from vlp.data.media.sources import Chunks, Deferred
from vlp.data.records import VideoEvents
from vlp.data.sample import Sample
from vlp.data.text.sequences import TokenSequence, prompted_sequence, truncated
from vlp.data.text.tokenizer import Tokenizer
from vlp.tasks.events.frames import VideoFrames, spread_frames
from vlp.tasks.locations.tokens import LocationTokens, TaskToken

CONTEXT_SENTENCES = 3  # A sentence is written after this many of its paragraph.
_LEAST_IN_VIEW = 0.6  # An event is described if this share of it, or of the window, is in view.


class VisibleEvent(NamedTuple):
    first: int  # This and `last` are boundaries in the window.
    last: int
    sentence: str
    context: tuple[str, ...]  # These are the sentences before it.


class Window(NamedTuple):
    length: int  # This many of its frames are inside the video.
    spans: list[tuple[int, int]]
    events: list[VisibleEvent]  # Enough of these is in view to describe them.


@dataclass(frozen=True, slots=True, kw_only=True)
class EventSentence(TokenSequence):
    """A sequence that is about only these `frames` of its window."""

    frames: tuple[int, ...]


class WindowText(NamedTuple):
    """A batch's text. Each sentence has a row of its own, since it sees only its event's frames."""

    spans: PackedText  # This has a row for each window.
    sentences: PackedText | None
    frames: Tensor | None  # [sentences, frames], by their numbers among all frames of the batch


def event_texts(annotation: VideoEvents) -> Iterator[str]:
    """Yield the sentences that a model writes for a video."""
    return (event.sentence for event in annotation.events)


def frames_of(video: Sample, fps: float) -> VideoFrames:
    return VideoFrames(video.media, video.texts[0].duration, fps)


def with_cached_frames(
    videos: Sequence[Sample], fill_cache: Callable[[Sequence[Sample]], Sequence[Sample]], frames: int, fps: float
) -> Sequence[Sample]:
    """Return the videos with cached features in place of their pixels. They are cached as clips of so many `frames`."""
    chunks = [frames_of(video, fps).in_chunks(frames) for video in videos]
    clips = [
        Sample(video.key, clip, ()) for video, its_chunks in zip(videos, chunks, strict=True) for clip in its_chunks
    ]
    cached = fill_cache(clips)
    if cached is clips:  # The cache has no room for them.
        return videos
    media = (clip.media for clip in cached)
    return [
        video._replace(media=Chunks(list(islice(media, len(its_chunks))), frames))
        for video, its_chunks in zip(videos, chunks, strict=True)
    ]


def random_window(
    sample: Sample, random: np.random.Generator, image_processor: ImageProcessor, fps: float, augment: bool
) -> Sample:
    """Return a window of `image_processor.frames` frames, with the events of one of the video's annotators."""
    annotation: VideoEvents = sample.texts[random.integers(len(sample.texts))]
    video, size = VideoFrames(sample.media, annotation.duration, fps), image_processor.frames
    latest = max(0, len(video) - size)
    # The start is drawn from beyond both ends and then clipped, or the video's first and last frames would be rare.
    first = int(np.clip(random.integers(-size // 4, latest + size // 4 + 1), 0, latest))
    spans, visible = set(), []
    for number, event in enumerate(annotation.events):
        start, end = (boundary - first for boundary in video.boundaries(event.start, event.end))
        span = max(start, 0), min(end, size)
        if (in_view := span[1] - span[0]) > 0:
            spans.add(span)
            if in_view >= _LEAST_IN_VIEW * min(end - start, size):
                earlier = annotation.events[max(0, number - CONTEXT_SENTENCES) : number]
                visible.append(VisibleEvent(*span, event.sentence, tuple(before.sentence for before in earlier)))
    crop = random_crop(random) if augment else WHOLE
    frames = Deferred(partial(video.take, range(first, first + size), image_processor, crop))
    return Sample(sample.key, frames, (Window(min(size, len(video)), sorted(spans), visible),))


def paragraph_prompt(tokenizer: Tokenizer, tokens: LocationTokens, earlier: Sequence[str], most: int) -> list[int]:
    """Return the last `most` tokens of the paragraph so far. A first sentence has none, and so is a plain caption."""
    separator = tokens.task(TaskToken.NEXT_SENTENCE)
    prompt = [token for sentence in earlier[-CONTEXT_SENTENCES:] for token in (*tokenizer.caption(sentence), separator)]
    return prompt[max(0, len(prompt) - most) :]


@dataclass(frozen=True)
class EventProcessor:
    """Gives one sequence of all the starts and ends in a window, and then the sentences of a few of its events."""

    tokenizer: Tokenizer
    tokens: LocationTokens
    max_tokens: int  # This limits a sentence, and also the paragraph before it.
    max_positions: int  # This limits the two together.
    frames_per_event: int
    events_per_window: int

    def __call__(self, windows: Sequence[Window], random: np.random.Generator) -> list[TokenSequence]:
        (window,), specials = windows, self.tokenizer.specials
        spans = window.spans[: self.tokens.bins]
        edges = [self.tokens.edge(edge)[boundary] for span in spans for edge, boundary in enumerate(span)]
        finding = prompted_sequence([specials.start, self.tokens.task(TaskToken.EVENTS)], [*edges, specials.end])
        chosen = [window.events[number] for number in random.permutation(len(window.events))[: self.events_per_window]]
        return [finding, *(self._sentence(event, random) for event in chosen)]

    def _sentence(self, event: VisibleEvent, random: np.random.Generator) -> EventSentence:
        specials = self.tokenizer.specials
        targets = [*self.tokenizer.caption(event.sentence), specials.end]
        # The paragraph before the sentence gets only the positions that the sentence leaves.
        room = min(self.max_tokens, self.max_positions - min(len(targets), self.max_tokens))
        prompt = paragraph_prompt(self.tokenizer, self.tokens, event.context, room)
        sequence = truncated(prompted_sequence([specials.start, *prompt], targets), len(prompt) + self.max_tokens)
        frames = spread_frames(event.first, event.last, self.frames_per_event, random)
        return EventSentence(
            sequence.tokens, sequence.targets, truncated_tokens=sequence.truncated_tokens, frames=frames
        )


def pack_windows(by_window: Sequence[Sequence[TokenSequence]], window: int) -> WindowText:
    """Pack what `EventProcessor` gave for each window of so many frames."""
    sentences, frames = [], []
    for number, sequences in enumerate(by_window):
        for sequence in sequences:
            if isinstance(sequence, EventSentence):
                sentences.append([sequence])
                frames.append([number * window + frame for frame in sequence.frames])
    spans = pack([sequences[:1] for sequences in by_window])
    return WindowText(spans, pack(sentences), torch.tensor(frames)) if sentences else WindowText(spans, None, None)
