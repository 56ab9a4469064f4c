"""Dense video description: ActivityNet Captions, YouCook2, or long videos of one's own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

from vlp.data.entries import Entry
from vlp.tasks.events.frames import VideoFrames
from vlp.data.long_videos import story_entries
from vlp.tasks.locations.tokens import SPAN, LocationTokens
from vlp.data.media.sources import Chunks
from vlp.data.records import Event, Split
from vlp.data.shapes.samples import shapes_splits
from vlp.data.shapes.stories import told_clip
from vlp.data.sample import Framed, ListSource, Sample
from vlp.data.splits import Splits
from vlp.tasks.events.samples import EventProcessor, random_window
from vlp.errors import UserError
from vlp.metrics import java
from vlp.metrics.dense import DenseScores, score_dense, score_paragraphs
from vlp.tasks.events.objective import EventPrediction
from vlp.pretrained import Model, paragraph
from vlp.tasks.events.inference import EventGenerator, Video
from vlp.tasks.evaluation import ScoredPrediction, EvalResult, EvalContext
from vlp.recipes.finetune import Fill, Lesson, Recipe, WritingConfig, limit_words
from vlp.data.config import FinetuneData
from vlp.report import Timeline
from vlp.settings import at_least, may_change_on_resume


@dataclass
class Data(FinetuneData):
    """The data.

    Args:
        videos: The folder of videos; by default the annotations' own. Or a folder of stored features, a .npy of
            [frames, width] for each video.
        events_per_window: Of a window with more, each pass describes this many at random. It finds them all.
    """

    videos: Path | None = may_change_on_resume(None)
    events_per_window: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(1, "--data.", self, "events_per_window")

    def entries(self, training: bool) -> dict[Split, list[Entry]]:
        return {
            split: [
                _without_empty_stories(entry) if training and (entry.split or split) != "test" else entry
                for entry in story_entries(file, self.videos, self.rules)
            ]
            for split, file in self.annotation_files.items()
        }

    def shapes(self) -> Splits:
        return shapes_splits(self.scenes, told_clip)


@dataclass
class Config(WritingConfig):
    """Finetune a model to find and describe the events of long videos."""

    output: Path = may_change_on_resume(Path("runs/dense"))
    data: Data = field(default_factory=Data)

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(2, "--model.", self.model, "frames")


def _without_empty_stories(entry: Entry) -> Entry:
    return entry._replace(sample=entry.sample._replace(texts=tuple(one for one in entry.sample.texts if one.events)))


def _footage(sample: Sample, model: Model) -> VideoFrames:
    return VideoFrames(sample.media, sample.texts[0].duration, model.network.spec.config.fps)


def _prepare(model: Model, train: Sequence[Sample], config: Config) -> None:
    shape = model.network.spec.stack
    if 2 * config.model.window + 2 > shape.positions:
        raise UserError(f"--model.window must be under {shape.positions // 2} for this model")
    model.keep_only(marks=LocationTokens(shape.vocabulary, SPAN, config.model.window))
    events = (event for sample in train for story in sample.texts for event in story.events)
    limit_words(model, config, (model.tokenizer.caption(event.sentence) for event in events))


def _cached(fill: Fill, model: Model, videos: Sequence[Sample]) -> Sequence[Sample]:
    frames = model.image_processor.frames
    chunks = [_footage(video, model).in_chunks(frames) for video in videos]
    clips = [Sample(video.key, clip, ()) for video, own in zip(videos, chunks, strict=True) for clip in own]
    if (filled := fill(clips)) is clips:
        return videos
    media = (clip.media for clip in filled)
    return [
        video._replace(media=Chunks(list(islice(media, len(own))), frames))
        for video, own in zip(videos, chunks, strict=True)
    ]


def _lesson(model: Model, train: Sequence[Sample], config: Config) -> Lesson:
    """A pass has as many windows of a video as it takes to cover it."""
    settings, marks = config.model, model.network.spec.marks
    assert marks
    image_processor = replace(model.image_processor, frames=settings.window)
    windows = [video for video in train for _ in range(math.ceil(len(_footage(video, model)) / settings.window))]
    frame = partial(random_window, image_processor=image_processor, fps=settings.fps, augment=not settings.freeze_tower)
    return Lesson(
        EventPrediction(model.network, config.label_smoothing),
        EventProcessor(
            model.tokenizer, marks, model.max_tokens, settings.frames, config.data.events_per_window, model.positions
        ),
        Framed(ListSource(windows, config.seed), frame, config.seed),
        image_processor,
    )


def _evaluate(context: EvalContext, samples: Sequence[Sample]) -> EvalResult:
    found = _narrated(context, samples, given=False)
    results = {samples[place].key: events for place, events in found.items()}
    references = {samples[place].key: [story.events for story in samples[place].texts] for place in found}
    scores, per_video = DenseScores({}, {})
    if any(map(any, references.values())):
        meteor = _meteor() if context.final and context.world.is_main_process and not java.lacking("METEOR") else None
        scores, per_video = score_dense(results, references, meteor)
    if scores and context.final:
        given = {samples[place].key: events for place, events in _narrated(context, samples, given=True).items()}
        scores |= {f"{name}, given segments": one for name, one in score_paragraphs(given, references).items()}
    marked = [
        ScoredPrediction(place, paragraph(events), (), per_video.get(key), timeline=Timeline(duration, events, truth))
        for place, events in found.items()
        for key, _, ((duration, truth), *_) in [samples[place]]
    ]
    records = {sample.key: list(map(_record, results.get(sample.key, ()))) for sample in samples}
    document = {"version": "VERSION 1.0", "results": records, "external_data": {"used": True, "details": "pretrained"}}
    return EvalResult(marked, document, {name: one for name, one in scores.items() if context.final or _is_logged(name)})


_meteor = cache(java.Meteor)  # it takes seconds to start, so one serves every split


def _narrated(context: EvalContext, samples: Sequence[Sample], given: bool) -> dict[int, list[Event]]:
    def video(sample: Sample) -> Video:
        duration, events = sample.texts[0]
        return Video(sample.media, duration, [event[:2] for event in events] if given else None)

    narrator, size = (
        EventGenerator(context.model, context.model.decoding, context.world.watchdog.tick),
        context.model.batch_size * 4,
    )
    return context.share_out(samples, lambda mine: narrator.stream(map(video, mine), size))


def _is_logged(name: str) -> bool:
    return name in (RECIPE.best_by, "F1", "F1@0.5", "CIDEr", "same_sentence")


def _record(event: Event) -> dict[str, object]:
    return {"sentence": event.sentence, "timestamp": event[:2], "confidence": round(event.confidence, 6)}


RECIPE = Recipe("Dense video description", "SODA_c_ROUGE-L", _prepare, _lesson, _evaluate, _cached)
