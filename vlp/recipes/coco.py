"""Image captioning: COCO, Flickr or a folder of one's own."""

from dataclasses import dataclass, field
from pathlib import Path

from vlp.data.entries import Entry
from vlp.data.files import IMAGE_SUFFIXES
from vlp.data.samples import Split
from vlp.data.shapes.samples import captioned_scene, shapes_splits
from vlp.data.splits import Splits
from vlp.recipes import captioning
from vlp.recipes.captioning import CaptionData, CaptioningConfig, captioned_entries
from vlp.recipes.finetune import Recipe
from vlp.settings import free


@dataclass
class Data(CaptionData):
    """The data.

    Args:
        images: The folder of images; by default the annotations' own. Or stored region features: a folder of .npz
            files, or the bottom-up TSV.
        val_images: The same for --data.val_annotations, if it is another.
        test_images: The same for --data.test_annotations, if it is another.
    """

    images: Path | None = free(None)
    val_images: Path | None = free(None)
    test_images: Path | None = free(None)

    def entries(self, training: bool) -> dict[Split, list[Entry]]:
        files: dict[Split, tuple[Path | None, Path | None]] = {
            "train": (self.annotations, self.images),
            "val": (self.val_annotations, self.val_images or self.images),
            "test": (self.test_annotations, self.test_images or self.images),
        }
        return {split: captioned_entries(file, root, IMAGE_SUFFIXES) for split, (file, root) in files.items() if file}

    def shapes(self) -> Splits:
        return shapes_splits(self.scenes, captioned_scene)


@dataclass
class Config(CaptioningConfig):
    """Finetune a model to caption images."""

    output: Path = free(Path("runs/coco"))
    data: Data = field(default_factory=Data)


RECIPE = Recipe("Image captioning", "CIDEr", captioning.prepare, captioning.lesson, captioning.examine)
