"""Image captioning: COCO, Flickr or a folder of one's own."""

from dataclasses import dataclass, field
from pathlib import Path

from vlp.data.annotations.labels import read_labels
from vlp.data.annotations.source import read_lines
from vlp.data.entries import Entry, located
from vlp.data.files import IMAGE_SUFFIXES
from vlp.data.records import Split
from vlp.data.shapes.samples import captioned_scene, shapes_splits
from vlp.data.splits import Splits, refuse_a_wrong_folder
from vlp.tasks.captioning.novel_objects import with_borrowed_sentences, without_images
from vlp.errors import UserError
from vlp.recipes import captioning
from vlp.recipes.captioning import CaptionData, CaptioningConfig
from vlp.recipes.finetune import Recipe
from vlp.settings import may_change_on_resume


@dataclass
class Data(CaptionData):
    """The data.

    Args:
        images: The folder of images; by default the annotations' own. Or stored region features: a folder of .npz
            files, or the bottom-up TSV.
        val_images: The same for --data.val_annotations, if it is another.
        test_images: The same for --data.test_annotations, if it is another.
        labels: Images that have labels in place of captions, to learn new words from: a table of file and label,
            COCO's instances, or a folder with a subfolder for each label.
        label_images: Their folder, if it is not --data.images.
        text: Plain text, a sentence a line, that shows how those words are used.
    """

    images: Path | None = may_change_on_resume(None)
    val_images: Path | None = may_change_on_resume(None)
    test_images: Path | None = may_change_on_resume(None)
    labels: Path | None = may_change_on_resume(None)
    label_images: Path | None = may_change_on_resume(None)
    text: Path | None = may_change_on_resume(None)

    def entries(self, training: bool) -> dict[Split, list[Entry]]:
        roots = {"val": self.val_images, "test": self.test_images}
        return {
            split: self.captioned_entries(file, roots.get(split) or self.images, IMAGE_SUFFIXES)
            for split, file in self.annotation_files.items()
        }

    def extras(self, train: list[Entry]) -> list[Entry]:
        sentences = read_lines(self.text) if self.text else []
        if self.text and not sentences:
            raise UserError(f"{self.text} is empty")
        labelled = with_borrowed_sentences(self._labelled(), sentences, train)
        return super().extras(train) + labelled + without_images(sentences, len(train) // 4)

    def _labelled(self) -> list[Entry]:
        if not self.labels:
            return []
        root = self.label_images or (self.labels if self.labels.is_dir() else self.images or self.labels.parent)
        records: list[tuple[int | str, str, tuple[str, ...], Split]] = [
            (*image, "train") for image in read_labels(self.labels, self.rules)
        ]
        entries = located(records, root, IMAGE_SUFFIXES, self.rules)
        refuse_a_wrong_folder(entries, "labelled")
        return entries

    def shapes(self) -> Splits:
        return shapes_splits(self.scenes, captioned_scene)


@dataclass
class Config(CaptioningConfig):
    """Finetune a model to caption images."""

    output: Path = may_change_on_resume(Path("runs/coco"))
    data: Data = field(default_factory=Data)


RECIPE = Recipe("Image captioning", "CIDEr", captioning.prepare, captioning.lesson, captioning.evaluate)
