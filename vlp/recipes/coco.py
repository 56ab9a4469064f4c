"""Image captioning: COCO, Flickr or a folder of one's own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from vlp.data.annotations.labels import read_labels
from vlp.data.annotations.source import read_lines
from vlp.data.entries import Entry, located
from vlp.data.files import IMAGE_SUFFIXES
from vlp.data.records import Split
from vlp.data.rules import FIRST_RULES
from vlp.data.sample import ListSource, Sample
from vlp.data.splits import refuse_a_wrong_folder
from vlp.errors import UserError
from vlp.models.heads import Head
from vlp.objectives.self_critical import SelfCritical
from vlp.pretrained import Model
from vlp.recipes.finetune import LanguageModellingConfig, Lesson, Recipe, fit_to_texts
from vlp.settings import at_least, may_change_on_resume
from vlp.tasks.captioning.entries import CaptionData
from vlp.tasks.captioning.evaluation import evaluate_captions
from vlp.tasks.captioning.head import CaptionHead, learned_styles
from vlp.tasks.captioning.novel_objects import novel_words, text_only_entries, with_unpaired_sentences
from vlp.tasks.captioning.samples import CaptionProcessor, caption_texts
from vlp.tasks.captioning.styles import style_tokens, with_plain_captions
from vlp.tasks.vqa.head import AnswerHead
from vlp.train.contrastive import caption_objective, retrieval_heads


@dataclass
class Data(CaptionData):
    """The data.

    Args:
        images: The folder of images; by default the annotations' own. Or stored region features: a folder of .npz
            files, or the bottom-up TSV.
        val_images: The folder for --data.val_annotations, if it is another.
        test_images: The folder for --data.test_annotations, if it is another.
        labels: Images that have labels in place of captions, to learn new words from: a table of file and label,
            COCO's instances, or a folder with a subfolder for each label.
        label_images: The folder of the labelled images, if it is not --data.images.
        text: Plain text, a sentence a line, that shows how the labels' words are used.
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
        labelled = with_unpaired_sentences(self._labelled(), sentences, train)
        return super().extras(train) + labelled + text_only_entries(sentences, most=len(train) // 4)

    def _labelled(self) -> list[Entry]:
        if not self.labels:
            return []
        root = self.label_images or (self.labels if self.labels.is_dir() else self.images or self.labels.parent)
        images = read_labels(self.labels, self.rules)
        entries = located(
            [(image.id, image.file, image.labels, "train") for image in images], root, IMAGE_SUFFIXES, self.rules
        )
        refuse_a_wrong_folder(entries, "labelled")
        return entries


@dataclass(kw_only=True)
class CaptioningConfig(LanguageModellingConfig):
    """Captioning, of images or of clips.

    Args:
        objective: Cross-entropy on the captions; or self-critical training for CIDEr, from a finetuned --init.
        contrastive: The weight of a contrastive loss. It gives the joint embedding that `vlp search` needs.
        style_weight: In a styled caption, the weight of the tokens that make its style.
        samples: The number of captions that self-critical training draws for each image.
    """

    data: CaptionData
    objective: Literal["cross_entropy", "scst"] = "cross_entropy"
    contrastive: float = 0.0
    style_weight: float = 4.0
    samples: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(2, "--", self, "samples")
        at_least(0, "--", self, "contrastive", "style_weight")
        if self.objective == "scst" and self.contrastive:
            raise UserError("--contrastive goes with cross-entropy, not with --objective scst")
        if self.objective == "scst" and not self.init:
            raise UserError("--objective scst improves a captioner; name a finetuned one with --init")


@dataclass
class Config(CaptioningConfig):
    """Finetune a model to caption images."""

    output: Path = may_change_on_resume(Path("runs/coco"))
    data: Data = field(default_factory=Data)


def prepare(model: Model, train: Sequence[Sample], config: CaptioningConfig, more_heads: Sequence[Head] = ()) -> None:
    network = model.network
    heads = [*retrieval_heads(network, config, config.contrastive), *more_heads]
    if config.data.named and config.objective == "cross_entropy":
        styles = sorted({caption.style for sample in train for caption in sample.texts if caption.style})
        heads.append(CaptionHead(network.spec, styles, novel_words(train)))
    elif learned := CaptionHead.find(network):  # This run teaches no styles, so the model keeps those that it has.
        heads.append(learned)
    if network.spec.chat and (answers := AnswerHead.find(network)) and not answers.answers:
        heads.append(answers)  # Captions have a prompt of their own, so the model can still be asked questions.
    network.set_heads(*heads)
    fit_to_texts(model, config, train, caption_texts)


def lesson(model: Model, train: Sequence[Sample], config: CaptioningConfig) -> Lesson:
    max_tokens = config.model.token_limit(model.max_positions)
    processor = CaptionProcessor(model.tokenizer, max_tokens, config.data.captions_per_image)
    if config.objective == "scst":
        return Lesson(
            _self_critical(model, train, config), processor, ListSource(train, config.seed), model.image_processor
        )
    if learned_styles(model.network):
        tokens = style_tokens((caption for sample in train for caption in sample.texts), model.tokenizer)
        processor = replace(processor, style_weights=dict.fromkeys(tokens, config.style_weight))
        if config.data.rules != FIRST_RULES:
            train = with_plain_captions(train)
    objective = caption_objective(model.network, config, config.contrastive, config.label_smoothing)
    return Lesson(objective, processor, ListSource(train, config.seed), model.image_processor)


def _self_critical(model: Model, train: Sequence[Sample], config: CaptioningConfig) -> SelfCritical:
    if any(caption.style or caption.is_unpaired for sample in train for caption in sample.texts):
        raise UserError(
            "--objective scst learns from plain captions alone; "
            "leave out labels and text, and styles with --data.style_column none"
        )
    references = ([caption.text for caption in sample.texts] for sample in train)
    return SelfCritical(
        model.network, model.tokenizer, model.vocabulary, references, config.samples, model.decoding.max_length
    )


RECIPE = Recipe("Image captioning", "CIDEr", prepare, lesson, evaluate_captions, caption_texts)
