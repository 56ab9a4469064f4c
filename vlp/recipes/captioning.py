"""What describing images and describing clips have in common."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from vlp.data.annotations import Columns, read_captions
from vlp.data.batch import Batch
from vlp.data.entries import Entry, located
from vlp.data.rules import FIRST_RULES
from vlp.data.records import Borrowed, Styled, style_of
from vlp.data.text.sequences import CaptionProcessor
from vlp.data.sample import ListSource, Sample
from vlp.tasks.captioning.styles import style_tokens, styled_again, with_plain_captions
from vlp.tasks.captioning.novel_objects import novel_words
from vlp.errors import UserError
from vlp.metrics.captions import score_captions
from vlp.metrics.objects import word_f1
from vlp.metrics.retrieval import recalls
from vlp.objectives.self_critical import SelfCritical
from vlp.pretrained import Model
from vlp.tasks.captioning.inference import CaptionGenerator
from vlp.tasks.retrieval.inference import embed_images, embed_texts
from vlp.tasks.evaluation import ScoredPrediction, EvalResult, EvalContext
from vlp.recipes.finetune import Lesson, WritingConfig, limit_words
from vlp.data.config import FinetuneData
from vlp.train.setup import word_objective
from vlp.recipes.topics import topic_table
from vlp.settings import at_least, may_change_on_resume


@dataclass
class CaptionData(FinetuneData):
    """The data.

    Args:
        captions_per_image: Of an image or clip with more, each pass takes this many at random.
        file_column: In a table, the column that names the files. By default it is found by its name.
        caption_column: The same for the captions. Several columns may be joined by commas.
        style_column: The same for each caption's style; `none` reads every caption as plain.
    """

    captions_per_image: int = 7
    file_column: str | None = may_change_on_resume(None)
    caption_column: str | None = may_change_on_resume(None)
    style_column: str | None = may_change_on_resume(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(1, "--data.", self, "captions_per_image")

    def extras(self, train: list[Entry]) -> list[Entry]:
        return styled_again(train)

    def captioned_entries(self, annotations: Path, root: Path | None, suffixes: Iterable[str]) -> list[Entry]:
        """Return the images or clips of an annotation file, found under `root` or else beside that file."""
        columns = Columns(self.file_column, self.caption_column, self.style_column, flag_prefix="--data.")
        images = read_captions(annotations, columns, self.rules)
        records = [(image.id, image.file, image.captions, image.split) for image in images]
        beside = annotations if annotations.is_dir() else annotations.parent
        return located(records, root or beside, suffixes, self.rules)


@dataclass(kw_only=True)
class CaptioningConfig(WritingConfig):
    """Captioning.

    Args:
        objective: Cross-entropy on the captions; or self-critical training for CIDEr, from a finetuned --init.
        contrastive: The weight of a contrastive loss beside that. It gives the joint embedding that `vlp search` needs.
        style_weight: In a styled caption, the weight of the words that make its style.
        samples: For scst, the captions drawn for each image.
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


def prepare(model: Model, train: Sequence[Sample], config: CaptioningConfig) -> None:
    model.keep_only(embedder=config.contrastive > 0)
    limit_words(model, config, (model.tokenizer.caption(text) for sample in train for text in sample.texts))
    if config.data.named and config.objective == "cross_entropy":
        model.styles = sorted({style for sample in train for text in sample.texts if (style := style_of(text))})
        model.novel_words = novel_words(train)


def lesson(model: Model, train: Sequence[Sample], config: CaptioningConfig) -> Lesson:
    writer = CaptionProcessor(model.tokenizer, model.max_tokens, config.data.captions_per_image)
    if config.objective == "scst":
        if any(isinstance(text, Borrowed | Styled) for sample in train for text in sample.texts):
            raise UserError(
                "--objective scst learns from plain captions alone; "
                "leave out labels and text, and styles with --data.style_column none"
            )
        references, length = (sample.texts for sample in train), model.decoding.max_length
        objective = SelfCritical(model.network, model.tokenizer, model.vocabulary, references, config.samples, length)
        return Lesson(objective, writer, ListSource(train, config.seed), model.image_processor)
    if model.styles:
        tokens = style_tokens((text for sample in train for text in sample.texts), model.tokenizer)
        writer = replace(writer, emphasis=dict.fromkeys(tokens, config.style_weight))
        if config.data.rules != FIRST_RULES:
            train = with_plain_captions(train)
    source = ListSource(train, config.seed)
    return Lesson(
        word_objective(model, config, config.contrastive, config.label_smoothing), writer, source, model.image_processor
    )


class _Said(NamedTuple):
    """All that is asked about an image, so that it is read once."""

    captions: dict[str | None, str]  # by style
    embeddings: tuple[np.ndarray, np.ndarray] | None  # its own, and its references'
    topics: np.ndarray | None


def evaluate(context: EvalContext, samples: Sequence[Sample]) -> EvalResult:
    model = context.model
    styles = [None, *(model.styles if context.final else ())]
    said = context.predict(samples, partial(_say, model, styles))
    captions = {place: one.captions[None] for place, one in said.items()}
    references = {place: _in_style(samples[place], None) or samples[place].texts for place in said}
    references = {place: texts for place, texts in references.items() if texts}
    scored = {place: captions[place] for place in references}
    scores = score_captions(scored, references) if references else None
    per_image = {place: row["CIDEr"] for place, row in scores.per_image.items()} if scores else {}
    marked = [ScoredPrediction(place, text, references.get(place, ()), per_image.get(place)) for place, text in captions.items()]
    # A benchmark's server rejects a file that lacks an image, so one that cannot be read gets an empty caption.
    records = [{"image_id": sample.key, "caption": captions.get(place, "")} for place, sample in enumerate(samples)]
    topics = {samples[place].key: one.topics for place, one in said.items() if one.topics is not None}
    tables = {"Topics": topic_table(model.topics, topics)} if topics else {}
    if not scores:
        return EvalResult(marked, records, {}, tables=tables)
    figures = scores.overall | word_f1(scored, references, model.novel_words)
    if embeddings := [pair for place in references if (pair := said[place].embeddings)]:
        images, texts = zip(*embeddings, strict=True)
        figures |= recalls(np.stack(images), np.concatenate(texts), np.repeat(range(len(texts)), list(map(len, texts))))
    for style in styles[1:]:
        if styled := {place: texts for place in said if (texts := _in_style(samples[place], style))}:
            written = {place: said[place].captions[style] for place in styled}
            figures[f"CIDEr {style}"] = score_captions(written, styled).overall["CIDEr"]
    return EvalResult(marked, records, figures, scores.intervals() if context.final else {}, tables)


def _say(model: Model, styles: list[str | None], batch: Batch) -> list[_Said]:
    visual, nothing = model.see(batch.inputs), [None] * len(batch.keys)
    in_references = {style_of(text) for texts in batch.texts for text in texts}
    styles = [style for style in styles if style is None or style in in_references]  # no other style is scored
    by_style = [[best.text for best, *_ in CaptionGenerator(model, style=style)(visual)] for style in styles]
    captions = [dict(zip(styles, own, strict=True)) for own in zip(*by_style, strict=True)]
    topics = model.network.topics(visual).cpu().numpy() if model.topics else nothing
    if not (model.network.spec.embeds and any(batch.texts)):
        return list(map(_Said, captions, nothing, topics))
    texts = embed_texts(model, [text for own in batch.texts for text in own])
    by_image = np.split(texts, np.cumsum([len(own) for own in batch.texts])[:-1])
    return list(map(_Said, captions, zip(embed_images(model, visual), by_image, strict=True), topics))


def _in_style(sample: Sample, style: str | None) -> tuple[str, ...]:
    return tuple(text for text in sample.texts if style_of(text) == style)
