"""Dense video description: ActivityNet Captions, YouCook2, or long videos of one's own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from vlp.data.config import FinetuneData
from vlp.data.entries import Entry
from vlp.data.records import Split
from vlp.data.sample import Augmented, ListSource, Sample
from vlp.errors import UserError
from vlp.models.unified import require_unified
from vlp.pretrained import Model
from vlp.recipes.finetune import FillCache, LanguageModellingConfig, Lesson, Recipe, fit_to_texts
from vlp.settings import at_least, may_change_on_resume
from vlp.tasks.events.entries import event_entries, without_empty_annotations
from vlp.tasks.events.evaluation import MAIN_SCORE, evaluate_events
from vlp.tasks.events.head import EventHead
from vlp.tasks.events.objective import EventPrediction
from vlp.tasks.events.samples import (
    EventProcessor,
    event_texts,
    frames_of,
    pack_windows,
    random_window,
    with_cached_frames,
)


@dataclass
class Data(FinetuneData):
    """The data.

    Args:
        videos: The folder of videos; by default the annotations' own. Or a folder of stored features, a .npy of
            [frames, width] for each video.
        events_per_window: If a window has more events, each epoch describes this many at random. It finds them all.
    """

    sample_kind = "events"

    videos: Path | None = may_change_on_resume(None)
    events_per_window: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(1, "--data.", self, "events_per_window")

    def entries(self, training: bool) -> dict[Split, list[Entry]]:
        return {
            split: [
                without_empty_annotations(entry) if training and (entry.split or split) != "test" else entry
                for entry in event_entries(file, self.videos, self.rules)
            ]
            for split, file in self.annotation_files.items()
        }


@dataclass
class Config(LanguageModellingConfig):
    """Finetune a model to find and describe the events of long videos."""

    output: Path = may_change_on_resume(Path("runs/dense"))
    data: Data = field(default_factory=Data)

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(2, "--model.", self.model, "frames")


def prepare(model: Model, train: Sequence[Sample], config: Config) -> None:
    network, settings = require_unified(model.network), config.model
    if 2 * settings.window + 2 > model.max_positions:
        raise UserError(f"--model.window must be under {model.max_positions // 2} for this model")
    network.set_heads(EventHead(network.spec, settings.window, settings.fps, settings.token_limit(model.max_positions)))
    fit_to_texts(model, config, train, event_texts)


def lesson(model: Model, train: Sequence[Sample], config: Config) -> Lesson:
    """Give each video as many random windows in an epoch as it would take to cover it."""
    head = EventHead.of(model.network)
    image_processor = replace(model.image_processor, frames=head.window)
    videos = [video for video in train for _ in range(math.ceil(len(frames_of(video, head.fps)) / head.window))]
    as_window = partial(
        random_window, image_processor=image_processor, fps=head.fps, augment=not config.model.freeze_tower
    )
    processor = EventProcessor(
        model.tokenizer,
        head.tokens,
        head.context_tokens,
        model.max_positions,
        frames_per_event=config.model.frames,
        events_per_window=config.data.events_per_window,
    )
    source = Augmented(ListSource(videos, config.seed), as_window, config.seed)
    objective = EventPrediction(model.network, config.label_smoothing)
    return Lesson(objective, processor, source, image_processor, partial(pack_windows, window=head.window))


def cache(fill: FillCache, model: Model, videos: Sequence[Sample]) -> Sequence[Sample]:
    return with_cached_frames(videos, fill, model.image_processor.frames, EventHead.of(model.network).fps)


RECIPE = Recipe("Dense video description", MAIN_SCORE, prepare, lesson, evaluate_events, event_texts, cache)
