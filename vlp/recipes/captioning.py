"""What describing images and describing clips have in common."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vlp.data.annotations import read_captions
from vlp.data.entries import Entry, located
from vlp.data.loader import Writer
from vlp.data.sentences import CaptionWriter
from vlp.data.source import Sample
from vlp.data.text import clean
from vlp.errors import UserError
from vlp.metrics.captions import score_captions
from vlp.objectives.objective import Objective
from vlp.objectives.self_critical import SelfCritical
from vlp.objectives.words import WordPrediction
from vlp.pretrained import Model
from vlp.recipes.evaluation import Marked, Outcome, Sitting
from vlp.recipes.finetune import FinetuneConfig, FinetuneData, limit_words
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


@dataclass(kw_only=True)
class CaptioningConfig(FinetuneConfig):
    """Captioning.

    Args:
        objective: Cross-entropy on the captions; or self-critical training for CIDEr, from a finetuned --init.
        label_smoothing: For cross-entropy.
        samples: For scst, the captions drawn for each image.
    """

    data: CaptionData
    objective: Literal["cross_entropy", "scst"] = "cross_entropy"
    label_smoothing: float = 0.1
    samples: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        within(0, 0.9, "--", self, "label_smoothing")
        at_least(2, "--", self, "samples")
        if self.objective == "scst" and not self.init:
            raise UserError("--objective scst improves a captioner; name a finetuned one with --init")


def captioned_entries(annotations: Path, root: Path | None, suffixes: Iterable[str]) -> list[Entry]:
    records = [(one.id, one.file, one.captions, one.split) for one in read_captions(annotations)]
    return located(records, root or (annotations if annotations.is_dir() else annotations.parent), suffixes)


def prepare(model: Model, train: Sequence[Sample], config: CaptioningConfig) -> None:
    model.forget_answers()
    limit_words(model, config, (model.tokenizer.encode(clean(text)) for sample in train for text in sample.texts))


def lesson(model: Model, train: Sequence[Sample], config: CaptioningConfig) -> tuple[Objective, Writer]:
    writer = CaptionWriter(model.tokenizer, config.model.max_tokens, config.data.captions_per_image)
    if config.objective == "cross_entropy":
        return WordPrediction(model.network, config.label_smoothing), writer
    references = (sample.texts for sample in train)
    return SelfCritical(
        model.network, model.tokenizer, model.vocabulary, references, config.samples, config.decoding.max_length
    ), writer


def examine(sitting: Sitting, samples: Sequence[Sample]) -> Outcome:
    captions = sitting.predict(samples, lambda batch: [found.text for found in sitting.model.describe(batch.inputs)])
    seen = {place: samples[place] for place in captions}
    references = {place: sample.texts for place, sample in seen.items() if sample.texts}
    scores = score_captions({place: captions[place] for place in references}, references) if references else None
    marked = [
        Marked(
            place,
            {"image_id": sample.key, "caption": captions[place]},
            captions[place],
            sample.texts,
            scores.per_image[place]["CIDEr"] if scores and sample.texts else None,
        )
        for place, sample in seen.items()
    ]
    return Outcome(
        marked, dict(scores.overall) if scores else {}, scores.intervals() if scores and sitting.final else {}
    )
