"""Video description: MSR-VTT, MSVD, the movie sets, or clips of one's own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vlp.data.entries import Entry, in_shards, with_flow_from
from vlp.data.files import VIDEO_SUFFIXES
from vlp.data.records import Split
from vlp.data.shapes.motion import captioned_clip
from vlp.data.shapes.samples import shapes_splits
from vlp.data.sample import Sample
from vlp.data.splits import Splits
from vlp.errors import UserError
from vlp.extras import require
from vlp.tasks.captioning.topics import WithTopics
from vlp.objectives.language_modelling import LanguageModelling
from vlp.pretrained import Model
from vlp.recipes import captioning
from vlp.recipes.captioning import CaptionData, CaptioningConfig
from vlp.recipes.finetune import Lesson, Recipe
from vlp.recipes.topics import find_topics
from vlp.settings import at_least, may_change_on_resume


@dataclass
class Data(CaptionData):
    """The data.

    Args:
        videos: The folder of clips; by default the annotations' own. Or a folder of stored features, a .npy of
            [frames, width] for each clip.
        shards: Clips with their captions in WebDataset shards, in place of --data.annotations.
        val_shards: The same in place of --data.val_annotations.
        flow: A second stream of stored features, named like those in --data.videos. s2vt has a stack for each.
    """

    videos: Path | None = may_change_on_resume(None)
    shards: str | None = may_change_on_resume(None)
    val_shards: str | None = may_change_on_resume(None)
    flow: Path | None = may_change_on_resume(None)

    @property
    def named(self) -> object | None:
        return self.annotations or self.shards

    def entries(self, training: bool) -> dict[Split, list[Entry]]:
        if (self.annotations and self.shards) or (self.val_annotations and self.val_shards):
            raise UserError("name a split's clips by annotations or by shards, not both")
        shards: dict[Split, str | None] = {"train": self.shards, "val": self.val_shards}
        entries = {
            split: self.captioned_entries(file, self.videos, VIDEO_SUFFIXES)
            for split, file in self.annotation_files.items()
        }
        if self.flow:
            entries = {split: with_flow_from(self.flow, clips, self.rules) for split, clips in entries.items()}
        return entries | {split: in_shards(pattern, self.rules) for split, pattern in shards.items() if pattern}

    def shapes(self) -> Splits:
        return shapes_splits(self.scenes, captioned_clip)


@dataclass
class Config(CaptioningConfig):
    """Finetune a model to describe clips.

    Args:
        topics: Add the interpretive loss: so many LDA topics of the captions are predicted from the pooled features.
        topic_weight: The weight of that loss.
    """

    output: Path = may_change_on_resume(Path("runs/video"))
    data: Data = field(default_factory=Data)
    topics: int = 0
    topic_weight: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(0, "--", self, "topics", "topic_weight")
        if self.topics:
            require("sklearn", "--topics", extra="topics")
        if self.topics and self.objective == "scst":
            raise UserError("--topics goes with cross-entropy, not with --objective scst")


def _prepare(model: Model, train: Sequence[Sample], config: Config) -> None:
    captioning.prepare(model, train, config)
    model.network.new_topic_head(config.topics)


def _lesson(model: Model, train: Sequence[Sample], config: Config) -> Lesson:
    lesson = captioning.lesson(model, train, config)
    if not config.topics:
        return lesson
    assert isinstance(lesson.objective, LanguageModelling)
    model.topics, by_clip = find_topics(train, config.topics, config.seed)
    return lesson._replace(objective=WithTopics(model.network, lesson.objective, by_clip, config.topic_weight))


RECIPE = Recipe("Video description", "CIDEr", _prepare, _lesson, captioning.evaluate)
