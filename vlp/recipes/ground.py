"""Grounded description and dense captioning: Flickr30k Entities, or ActivityNet-Entities."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from vlp.data.annotations.video_entities import FRAMES
from vlp.data.batch import Batch
from vlp.tasks.grounding.samples import GroundingProcessor, randomly_cropped
from vlp.data.entries import Entry
from vlp.tasks.grounding.entries import entity_entries
from vlp.data.long_videos import segment_entries
from vlp.tasks.locations.tokens import BOX, TIMED_BOX, LocationTokens
from vlp.data.media.sources import Segment
from vlp.data.records import Box, Grounded, Split
from vlp.data.shapes.samples import grounded_scene, shapes_splits
from vlp.data.sample import Framed, ListSource, Sample, Source
from vlp.data.splits import Splits
from vlp.data.text.cleaning import clean
from vlp.data.media.tensors import VisualFeatures
from vlp.errors import UserError
from vlp.metrics.captions import score_captions
from vlp.metrics.grounding import Named, Reference, grounding_accuracy, grounding_f1, noun_of
from vlp.objectives.language_modelling import LanguageModelling
from vlp.pretrained import Caption, Model
from vlp.tasks.captioning.inference import CaptionGenerator
from vlp.tasks.grounding.inference import Canvas, Grounder, words_of
from vlp.tasks.evaluation import ScoredPrediction, EvalResult, EvalContext
from vlp.recipes.finetune import Lesson, Recipe, WritingConfig, limit_words
from vlp.data.config import FinetuneData
from vlp.report import Outline
from vlp.tasks.locations.decoding import Placed, Wanted
from vlp.settings import at_least, may_change_on_resume

BINS = 64


@dataclass
class Data(FinetuneData):
    """The data.

    Args:
        images: For Flickr30k Entities, the folder of images, or stored region features.
        videos: For ActivityNet-Entities, the folder of videos.
        captions_per_image: Of an image with more, each pass takes this many at random.
    """

    images: Path | None = may_change_on_resume(None)
    videos: Path | None = may_change_on_resume(None)
    captions_per_image: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(1, "--data.", self, "captions_per_image")

    def entries(self, training: bool) -> dict[Split, list[Entry]]:
        if not (files := self.annotation_files):
            return {}
        if not (root := self.images or self.videos) or (self.images and self.videos):
            raise UserError("give --data.images for Flickr30k Entities, or --data.videos for ActivityNet-Entities")
        return {
            split: (entity_entries if self.images else segment_entries)(file, root, rules=self.rules)
            for split, file in files.items()
        }

    def shapes(self) -> Splits:
        return shapes_splits(self.scenes, grounded_scene)


@dataclass
class Config(WritingConfig):
    """Finetune a model to give phrases their boxes, and boxes their phrases."""

    output: Path = may_change_on_resume(Path("runs/ground"))
    data: Data = field(default_factory=Data)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data.videos and self.model.frames == 1:
            self.model.frames = FRAMES


def _prepare(model: Model, train: Sequence[Sample], config: Config) -> None:
    network = model.network
    model.keep_only(marks=LocationTokens(network.spec.stack.vocabulary, TIMED_BOX if config.data.videos else BOX, BINS))
    network.spec = replace(network.spec, resize_to=None)  # a box may lie outside the middle that GIT sees
    limit_words(model, config, (model.tokenizer.caption(_text(one)) for sample in train for one in sample.texts))


def _lesson(model: Model, train: Sequence[Sample], config: Config) -> Lesson:
    spec = model.network.spec
    assert spec.marks
    source: Source = (listed := ListSource(train, config.seed))
    if model.network.tower and not model.network.tower.frozen:
        source = Framed(listed, partial(randomly_cropped, image_processor=model.image_processor), config.seed)
    writer = GroundingProcessor(
        model.tokenizer, spec.marks, model.max_tokens, model.positions, config.data.captions_per_image
    )
    return Lesson(LanguageModelling(model.network, config.label_smoothing), writer, source, model.image_processor)


class _Answered(NamedTuple):
    given: list[tuple[Named, Box]]  # each true phrase, and the box that the model finds for it
    caption: Caption | None  # its own, which is written only for the final scores
    written: list[Named]


def _evaluate(context: EvalContext, samples: Sequence[Sample]) -> EvalResult:
    answered = context.predict(samples, partial(_answer, context.model, context.final))
    if not (given := [pair for one in answered.values() for pair in one.given]) and not context.final:
        raise UserError("none of the validation captions has a phrase with a box")
    scores = grounding_accuracy(given) if given else {}
    if not (captions := {place: one.caption for place, one in answered.items() if one.caption}):
        return EvalResult([], [], scores)
    references = {place: list(map(_text, samples[place].texts)) for place in captions}
    if given:
        scores |= grounding_f1((one.written, list(map(_reference, samples[at].texts))) for at, one in answered.items())
        scores |= score_captions({place: one.text for place, one in captions.items()}, references).overall
    marked = [
        ScoredPrediction(
            place,
            caption.text,
            references[place],
            grounding_accuracy(own)["accuracy"] if (own := answered[place].given) else None,
            outlines=[Outline(one.phrase, one.box, one.time) for one in caption.regions],
        )
        for place, caption in captions.items()
    ]
    return EvalResult(marked, [_record(sample, captions.get(place)) for place, sample in enumerate(samples)], scores)


def _answer(model: Model, final: bool, batch: Batch) -> list[_Answered]:
    grounder, visual = Grounder(model), model.see(batch.inputs)
    boxed = [[caption for caption in own if caption.phrases] for own in batch.texts]
    asked = [[(one.words, [Wanted(at.start, at.stop, at.time) for at in one.phrases]) for one in own] for own in boxed]
    given = [
        list(chain.from_iterable(map(_paired, *image)))
        for image in zip(boxed, grounder.place(visual, asked), strict=True)
    ]
    if not final:
        return [_Answered(pairs, None, []) for pairs in given]
    captions = [best for best, *_ in CaptionGenerator(model, ground=True)(visual)]
    return list(map(_Answered, given, captions, _written(grounder, visual, captions, batch.texts)))


def _paired(caption: Grounded, found: list[tuple[Wanted, Placed]]) -> Iterable[tuple[Named, Box]]:
    """A phrase that there was no room to look for is a miss."""
    return zip(_reference(caption).boxed, chain((one.box for _, one in found), repeat((0, 0, 0, 0))), strict=False)


def _written(
    grounder: Grounder, visual: VisualFeatures, captions: list[Caption], truths: list[tuple[Grounded, ...]]
) -> list[list[Named]]:
    """A clip has true boxes on one frame only, so the written phrases are looked for again on that frame."""
    if visual.times is None:
        return [[Named(noun_of(one.phrase.split()), one.box) for one in caption.regions] for caption in captions]
    asked = []
    for caption, own in zip(captions, truths, strict=True):
        text, regions = caption.text, caption.regions
        times = {noun_of(one.words[: phrase.stop]): phrase.time for one in own for phrase in reversed(one.phrases)}
        words, spans = [word[0] for word in words_of(text)], (one.span or (0, 0) for one in regions)
        places = ((len(words_of(text[:start])), len(words_of(text[:stop]))) for start, stop in spans)
        asked.append([(words, [Wanted(start, stop, times.get(noun_of(words[:stop]))) for start, stop in places])])
    return [
        [Named(noun_of(words[: phrase.stop]), placed.box) for phrase, placed in found]
        for ((words, _),), (found,) in zip(asked, grounder.place(visual, asked), strict=True)
    ]


def _reference(caption: Grounded) -> Reference:
    return Reference(caption.words, [Named(noun_of(caption.words[: one.stop]), one.box) for one in caption.phrases])


def _text(caption: Grounded) -> str:
    return clean(" ".join(caption.words))


def _record(sample: Sample, caption: Caption | None) -> dict[str, Any]:
    """Return a sample's entry in the predictions. An unreadable one has no caption, and keeps an empty entry."""
    if caption is None:
        return {"image_id": sample.key, "caption": "", "phrases": []}
    canvas = Canvas.of(sample.media)
    phrases = [canvas.scaled(region).as_record() for region in caption.regions]
    record = {"image_id": sample.key, "caption": caption.text, "phrases": phrases}
    if isinstance(clip := sample.media, Segment):
        record["segment"] = [round(edge * clip.clip.duration, 3) for edge in (clip.start, clip.stop)]
    return record


RECIPE = Recipe("Grounded description", "accuracy", _prepare, _lesson, _evaluate)
