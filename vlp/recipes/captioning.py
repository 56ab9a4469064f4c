"""What describing images and describing clips have in common."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from vlp.data.annotations import read_captions
from vlp.data.batch import Batch
from vlp.data.entries import Entry, located
from vlp.data.loader import Writer
from vlp.data.samples import Borrowed, Styled, style_of
from vlp.data.sentences import CaptionWriter
from vlp.data.source import Sample
from vlp.data.styles import style_tokens, styled_again
from vlp.data.text import clean
from vlp.data.unpaired import novel_words
from vlp.errors import UserError
from vlp.metrics.captions import score_captions
from vlp.metrics.objects import word_f1
from vlp.metrics.retrieval import recalls
from vlp.objectives.objective import Objective
from vlp.objectives.self_critical import SelfCritical
from vlp.pretrained import Model
from vlp.pretrained.captioning import Describer
from vlp.pretrained.retrieval import embed_images, embed_texts
from vlp.recipes.evaluation import Marked, Outcome, Sitting
from vlp.recipes.finetune import FinetuneConfig, FinetuneData, limit_words
from vlp.recipes.recipe import word_objective
from vlp.settings import at_least, within


@dataclass
class CaptionData(FinetuneData):
    """The data.

    Args:
        captions_per_image: Of an image or clip with more, each pass takes this many at random.
    """

    captions_per_image: int = 7

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(1, "--data.", self, "captions_per_image")

    def extras(self, train: list[Entry]) -> list[Entry]:
        return styled_again(train)


@dataclass(kw_only=True)
class CaptioningConfig(FinetuneConfig):
    """Captioning.

    Args:
        objective: Cross-entropy on the captions; or self-critical training for CIDEr, from a finetuned --init.
        label_smoothing: For cross-entropy.
        contrastive: The weight of a contrastive loss beside that. It gives the joint embedding that `vlp search` needs.
        style_weight: In a styled caption, the weight of the words that make its style.
        samples: For scst, the captions drawn for each image.
    """

    data: CaptionData
    objective: Literal["cross_entropy", "scst"] = "cross_entropy"
    label_smoothing: float = 0.1
    contrastive: float = 0.0
    style_weight: float = 4.0
    samples: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        within(0, 0.9, "--", self, "label_smoothing")
        at_least(2, "--", self, "samples")
        at_least(0, "--", self, "contrastive", "style_weight")
        if self.objective == "scst" and self.contrastive:
            raise UserError("--contrastive goes with cross-entropy, not with --objective scst")
        if self.objective == "scst" and not self.init:
            raise UserError("--objective scst improves a captioner; name a finetuned one with --init")


def captioned_entries(annotations: Path, root: Path | None, suffixes: Iterable[str]) -> list[Entry]:
    records = [(one.id, one.file, one.captions, one.split) for one in read_captions(annotations)]
    return located(records, root or (annotations if annotations.is_dir() else annotations.parent), suffixes)


def prepare(model: Model, train: Sequence[Sample], config: CaptioningConfig) -> None:
    model.forget_answers()
    model.network.keep_embedder(config.contrastive > 0)
    limit_words(model, config, (model.tokenizer.encode(clean(text)) for sample in train for text in sample.texts))
    if config.data.named and config.objective == "cross_entropy":
        model.styles = sorted({style for sample in train for text in sample.texts if (style := style_of(text))})
        model.novel_words = novel_words(train)


def lesson(model: Model, train: Sequence[Sample], config: CaptioningConfig) -> tuple[Objective, Writer]:
    writer = CaptionWriter(model.tokenizer, config.model.max_tokens, config.data.captions_per_image)
    if config.objective == "scst":
        if any(isinstance(text, Borrowed | Styled) for sample in train for text in sample.texts):
            raise UserError("--objective scst learns from plain captions alone; leave out styles, labels and text")
        references, length = (sample.texts for sample in train), config.decoding.max_length
        return SelfCritical(
            model.network, model.tokenizer, model.vocabulary, references, config.samples, length
        ), writer
    if model.styles:
        tokens = style_tokens((text for sample in train for text in sample.texts), model.tokenizer)
        writer = replace(writer, emphasis=dict.fromkeys(tokens, config.style_weight))
    return word_objective(model, config, config.contrastive, config.label_smoothing), writer


def examine(sitting: Sitting, samples: Sequence[Sample]) -> Outcome:
    captions = _captions(sitting, samples)
    references = {place: _in_style(samples[place], None) or samples[place].texts for place in captions}
    references = {place: texts for place, texts in references.items() if texts}
    scored = {place: captions[place] for place in references}
    scores = score_captions(scored, references) if references else None
    marked = [
        Marked(
            place,
            {"image_id": samples[place].key, "caption": caption},
            caption,
            references.get(place, ()),
            scores.per_image[place]["CIDEr"] if scores and place in references else None,
        )
        for place, caption in captions.items()
    ]
    if not scores:
        return Outcome(marked, {}, {})
    figures = scores.overall | word_f1(scored, references, sitting.model.novel_words)
    if sitting.model.network.embedder:
        figures |= _recalls(sitting, [samples[place] for place in references])
    for style in sitting.model.styles if sitting.final else ():
        figures |= _style_score(sitting, [samples[place] for place in references], style)
    return Outcome(marked, figures, scores.intervals() if sitting.final else {})


def _captions(sitting: Sitting, samples: Sequence[Sample], style: str | None = None) -> dict[int, str]:
    describe = Describer(sitting.model, style=style)
    return sitting.predict(samples, lambda batch: [best.text for best, *_ in describe(batch.inputs)])


def _in_style(sample: Sample, style: str | None) -> tuple[str, ...]:
    return tuple(text for text in sample.texts if style_of(text) == style)


def _style_score(sitting: Sitting, samples: Sequence[Sample], style: str) -> dict[str, float]:
    if not (styled := [sample for sample in samples if _in_style(sample, style)]):
        return {}
    references = {place: _in_style(sample, style) for place, sample in enumerate(styled)}
    return {f"CIDEr {style}": score_captions(_captions(sitting, styled, style), references).overall["CIDEr"]}


def _recalls(sitting: Sitting, samples: Sequence[Sample]) -> dict[str, float]:
    def embed(batch: Batch) -> list[tuple[np.ndarray, np.ndarray]]:
        texts = embed_texts(sitting.model, [text for own in batch.texts for text in own])
        by_image = np.split(texts, np.cumsum([len(own) for own in batch.texts])[:-1])
        return list(zip(embed_images(sitting.model, batch.inputs), by_image, strict=True))

    images, texts = zip(*sitting.predict(samples, embed).values(), strict=True)
    return recalls(np.stack(images), np.concatenate(texts), np.repeat(range(len(texts)), list(map(len, texts))))
