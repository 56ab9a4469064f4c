"""What happens when in long videos. Memory holds a few windows of each, however long it is."""

import logging
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import islice
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from vlp.data.media.features import Features
from vlp.tasks.events.frames import VideoFrames, spread
from vlp.tasks.locations.tokens import SPAN
from vlp.data.media.sources import Chunks, Clip, Media, by_suffix, present
from vlp.data.records import Event
from vlp.data.media.tensors import VisualFeatures, as_clips, as_frames, join
from vlp.tasks.events.samples import paragraph_prompt
from vlp.errors import BadSample
from vlp.generation import Decoding
from vlp.generation.programs import follow, in_lockstep
from vlp.tasks.locations.decoding import Span
from vlp.tasks.events.merging import merged, window_starts

if TYPE_CHECKING:
    from vlp.pretrained.model import Model

log = logging.getLogger(__name__)

_FRAMES_AT_ONCE = 16


class Video(NamedTuple):
    media: Media
    duration: float | None = None  # in seconds; only stored features need it
    segments: Sequence[tuple[float, float]] | None = None  # to describe, in place of finding events


class _Find(NamedTuple):
    window: VisualFeatures
    length: int


class _Describe(NamedTuple):
    clip: VisualFeatures
    earlier: list[str]


Steps = Generator[_Find | _Describe, Any, list[Event] | BadSample]


def paragraph(events: Iterable[Event]) -> str:
    """Their sentences in order, with capitals and full stops. One that repeats the last is left out."""
    sentences: list[str] = []
    for text in (event.sentence.strip() for event in events if event.sentence.strip(" .")):
        sentence = text[0].upper() + text[1:] + "." * (text[-1] not in ".!?…。")
        sentences += [sentence] * (sentence not in sentences[-1:])
    return " ".join(sentences)


class EventGenerator:
    """Each video is a generator that asks for a window to be searched or an event to be described, one at a time."""

    def __init__(self, model: "Model", decoding: Decoding, on_progress: Callable[[], object] = lambda: None) -> None:
        self._model, self._decoding, self._on_progress = model, decoding, on_progress
        self._scripts = model.scripts([SPAN], "find events", "dense")
        self._config = model.network.spec.config

    def stream(self, videos: Iterable[Video], batch_size: int) -> Iterator[list[Event] | BadSample]:
        remaining = iter(videos)
        while batch := list(islice(remaining, batch_size)):
            with torch.no_grad():
                told = in_lockstep([self._told_or_refused(video) for video in batch], self._serve)
            yield from told

    def _told_or_refused(self, video: Video) -> Steps:
        try:
            reel = _Reel(self._model, _footage(video, self._config.fps))
            return (yield from self._found(reel) if video.segments is None else self._given(reel, video.segments))
        except BadSample as fault:
            return BadSample(f"{video.media}: {fault}") if isinstance(video.media, str | PathLike) else fault

    def _found(self, reel: "_Reel") -> Steps:
        events: list[Event] = []
        spans: list[Span] = []
        size, frames = self._config.window, len(reel.footage)
        starts = window_starts(frames, size)
        for before, first, following in zip([0, *starts], starts, [*starts[1:], frames], strict=False):
            found = yield _Find(reel.clip(range(first, first + size)), min(size, frames))
            found = [Span(first + span.first, first + span.last, span.confidence) for span in found]
            spans = merged(spans, found, first, before + size) if first else found
            while spans and spans[0].last <= following:  # no later window can change it
                start, end, sure = spans.pop(0)
                event = yield from self._described(reel, reel.footage.seconds(start), reel.footage.seconds(end), events)
                events.append(event._replace(confidence=math.sqrt(event.confidence * sure)))
        return events

    def _given(self, reel: "_Reel", segments: Sequence[tuple[float, float]]) -> Steps:
        events: list[Event] = []
        for start, end in sorted(segments):
            if not 0 <= start < (inside := min(end, reel.footage.duration)):
                raise BadSample(f"{start:g} to {end:g} s is no stretch of its {reel.footage.duration:g} s")
            events.append((yield from self._described(reel, start, inside, events)))
        return events

    def _described(
        self, reel: "_Reel", start: float, end: float, earlier: list[Event]
    ) -> Generator[_Describe, Any, Event]:
        clip = reel.clip(spread(*reel.footage.boundaries(start, end), self._config.frames))
        return Event(start, end, *(yield _Describe(clip, [event.sentence for event in earlier[-8:]])))

    def _serve(self, asks: dict[int, _Find | _Describe]) -> dict[int, Any]:
        self._on_progress()
        windows = {number: ask for number, ask in asks.items() if isinstance(ask, _Find)}
        clips = {number: ask for number, ask in asks.items() if isinstance(ask, _Describe)}
        replies = [*self._find(list(windows.values())), *self._describe(list(clips.values()))]
        return dict(zip([*windows, *clips], replies, strict=True))

    def _find(self, asks: list[_Find]) -> list[list[Span]]:
        if not asks:
            return []
        network, lengths = self._model.unified, [ask.length for ask in asks]
        timelines = network.as_timeline(self._model.see(join([ask.window for ask in asks])), lengths)
        return [spans for (spans,) in follow(network, timelines, [[self._scripts.spans(one)] for one in lengths])]

    def _describe(self, asks: list[_Describe]) -> list[tuple[str, float]]:
        if not asks:
            return []
        model, marks = self._model, self._scripts.marks
        room = max(0, min(model.max_tokens, model.positions - self._decoding.max_length))
        prompts = [[paragraph_prompt(model.tokenizer, marks, ask.earlier, room)] for ask in asks]
        clips = model.see(join([ask.clip for ask in asks]))
        found = model.search(clips, self._decoding, prompts, seeds=[len(ask.earlier) for ask in asks])
        if cut := sum(not best.ended for ((best, *_),) in found):
            log.warning(
                "%d of these sentences ran into max_length (%d), and are cut short", cut, self._decoding.max_length
            )
        return [(model.tokenizer.decode(best.tokens), best.confidence) for ((best, *_),) in found]


def _footage(video: Video, fps: float) -> VideoFrames:
    media = present(by_suffix(video.media))
    if not isinstance(media, Clip | Features | Chunks):
        raise BadSample("it is not a video (.mp4, .mov, .avi, .mkv or .webm), nor stored features")
    if not (duration := media.duration if isinstance(media, Clip) else video.duration):
        raise BadSample("stored features do not say how long their video is; give its duration")
    return VideoFrames(media, duration, fps)


class _Reel:
    """The features of a video's newest frames, so that overlapping windows and their events compute each once."""

    def __init__(self, model: "Model", footage: VideoFrames) -> None:
        self.footage, self._model = footage, model
        self._stills: dict[int, VisualFeatures] = {}

    def clip(self, numbers: Iterable[int]) -> VisualFeatures:
        wanted = [min(number, len(self.footage) - 1) for number in numbers]
        absent = sorted(set(wanted) - self._stills.keys())
        for first in range(0, len(absent), _FRAMES_AT_ONCE):
            self._compute(absent[first : first + _FRAMES_AT_ONCE])
        stills = VisualFeatures(*(torch.cat([self._stills[number][part] for number in wanted]) for part in (0, 1)))  # type: ignore[misc]
        for number in list(self._stills)[: -2 * self._model.network.spec.config.window]:
            del self._stills[number]
        return as_clips(stills, torch.arange(len(wanted))[None])

    def _compute(self, numbers: list[int]) -> None:
        shown = numbers * (2 if len(numbers) == 1 else 1)  # one alone would be pooled as an image is
        stills = as_frames(self._model.see(self.footage.take(shown, self._model.image_processor)), len(shown))
        features, boxes = stills.features.cpu(), stills.boxes.cpu()
        self._stills |= {number: VisualFeatures(features[at, None], boxes[at, None]) for at, number in enumerate(numbers)}
