"""Video description: MSR-VTT, MSVD, the movie sets, or clips of one's own."""

from dataclasses import dataclass, field
from pathlib import Path

from vlp.data.entries import Entry, in_shards
from vlp.data.files import VIDEO_SUFFIXES
from vlp.data.samples import Split
from vlp.data.shapes.motion import captioned_clip
from vlp.data.shapes.samples import shapes_splits
from vlp.data.splits import Splits
from vlp.errors import UserError
from vlp.recipes import captioning
from vlp.recipes.captioning import CaptionData, CaptioningConfig, captioned_entries
from vlp.recipes.finetune import Recipe
from vlp.settings import free


@dataclass
class Data(CaptionData):
    """The data.

    Args:
        videos: The folder of clips; by default the annotations' own. Or a folder of stored features, a .npy of
            [frames, width] for each clip.
        shards: Clips with their captions in WebDataset shards, in place of --data.annotations.
        val_shards: The same in place of --data.val_annotations.
    """

    videos: Path | None = free(None)
    shards: str | None = free(None)
    val_shards: str | None = free(None)

    @property
    def named(self) -> object | None:
        return self.annotations or self.shards

    def entries(self, training: bool) -> dict[Split, list[Entry]]:
        if (self.annotations and self.shards) or (self.val_annotations and self.val_shards):
            raise UserError("name a split's clips by annotations or by shards, not both")
        files: dict[Split, Path | None] = {
            "train": self.annotations,
            "val": self.val_annotations,
            "test": self.test_annotations,
        }
        shards: dict[Split, str | None] = {"train": self.shards, "val": self.val_shards}
        entries = {split: captioned_entries(file, self.videos, VIDEO_SUFFIXES) for split, file in files.items() if file}
        return entries | {split: in_shards(pattern) for split, pattern in shards.items() if pattern}

    def shapes(self) -> Splits:
        return shapes_splits(self.scenes, captioned_clip)


@dataclass
class Config(CaptioningConfig):
    """Finetune a model to describe clips."""

    output: Path = free(Path("runs/video"))
    data: Data = field(default_factory=Data)


RECIPE = Recipe("Video description", "CIDEr", captioning.prepare, captioning.lesson, captioning.examine)
