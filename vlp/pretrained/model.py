"""A network with its vocabulary and decoding settings."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeVar

import torch

from vlp.data.batch import map_tensors
from vlp.data.media.features import Features
from vlp.tasks.locations.tokens import LocationTokens
from vlp.data.media.sources import Media
from vlp.data.records import Event
from vlp.data.text.sequences import USUAL_ANSWER_LENGTH, QuestionProcessor, longest_prompt
from vlp.data.text.tokenizer import Tokenizer
from vlp.data.media.processor import ImageProcessor
from vlp.data.media.tensors import Inputs, VisualFeatures
from vlp.errors import BadSample, UserError
from vlp.models.network import Network
from vlp.models.unified import UnifiedModel
from vlp.tasks.vqa.inference import Answer, answer_batch
from vlp.tasks.batching import in_batches
from vlp.tasks.captioning.inference import Caption, CaptionGenerator
from vlp.tasks.events.inference import EventGenerator, Video
from vlp.tasks.saliency.inference import Explanation, Method, explain
from vlp.tasks.grounding.inference import Canvas, Grounder, Region
from vlp.tasks.retrieval.inference import Found, search_folder
from vlp.generation import Constraints, Decoding, Hypothesis, Vocabulary, search
from vlp.tasks.locations.decoding import USUAL_PHRASE_LENGTH, Scripts

Result = TypeVar("Result")


@dataclass(repr=False, eq=False)
class Model:
    network: Network
    tokenizer: Tokenizer
    decoding: Decoding
    preset: str
    answers: list[str] | None = None  # the classifier's; empty where answers are written; None where it has none
    styles: list[str] = field(default_factory=list)
    novel_words: list[str] = field(default_factory=list)  # that it learned from labels alone; they are scored by F1
    topics: list[list[str]] = field(default_factory=list)  # of the interpretive loss, each by its likeliest words
    max_answer_length: int = USUAL_ANSWER_LENGTH  # in tokens, of an answer that it writes
    max_phrase_length: int = USUAL_PHRASE_LENGTH  # in tokens, of what it calls a box

    @property
    def unified(self) -> UnifiedModel:
        """For what only that can do."""
        if not isinstance(self.network, UnifiedModel):
            raise UserError(
                f"{self.network.blueprint.config.decoder} only writes captions; this needs the unified model"
            )
        return self.network

    @property
    def device(self) -> torch.device:
        return self.network.head.bias.device

    @property
    def image_processor(self) -> ImageProcessor:
        spec = self.network.spec
        feature_width = None if spec.tower else spec.visual_width
        return ImageProcessor(
            spec.config.image_size,
            spec.config.frames,
            spec.resize_to,
            feature_width,
            spec.trained_on_boxes,
            spec.relates_boxes,
        )

    @property
    def vocabulary(self) -> Vocabulary:
        specials, size = self.tokenizer.specials, self.network.spec.tokens
        return Vocabulary(specials.start, specials.end, self.tokenizer.unwritable(size))

    @property
    def max_tokens(self) -> int:
        """The most tokens of a text that this model learns from or embeds."""
        return self.network.spec.config.max_tokens or self.positions - 1

    @property
    def positions(self) -> int:
        """How many tokens the model can read in one sequence."""
        return self.network.spec.stack.positions

    @property
    def question_writer(self) -> QuestionProcessor:
        if self.answers:
            return QuestionProcessor(self.tokenizer, self.max_tokens, written=False)
        max_tokens = min(self.max_tokens, longest_prompt(self.positions))
        return QuestionProcessor(self.tokenizer, max_tokens, True, self.max_answer_length, self.positions)

    @property
    def batch_size(self) -> int:
        """Enough to keep the device busy."""
        return max(4, (32 if self.device.type == "cpu" else 128) // self.image_processor.frames)

    def caption(self, images: Media | Iterable[Media], **options: Any) -> list[Caption]:
        """One caption for each path or PIL image.

        `options` override the model's search settings, as in `beam_size=5`, or steer it, as in `include=["dog"]`.
        """
        return [best for best, *_ in self.captions(images, count=1, **options)]

    def captions(self, images: Media | Iterable[Media], count: int = 5, **options: Any) -> list[list[Caption]]:
        """`count` different captions for each image, the usual one first."""
        return [_or_raise(result) for _, result in self.stream(_listed(images), count=count, **options)]

    def stream(
        self, images: Iterable[Media], *, batch_size: int | None = None, **options: Any
    ) -> Iterator[tuple[Media, list[Caption] | BadSample]]:
        """Each image with its captions, or with the reason that it has none, holding one batch at a time."""
        describe = CaptionGenerator(self, **options)
        size = batch_size or max(1, self.batch_size // describe.breadth)

        def work(inputs: Inputs, shown: list[Media]) -> list[list[Caption]]:
            return list(map(_in_pixels, describe(inputs), shown))

        return in_batches(((image, image) for image in images), self.image_processor, work, size)

    def events(
        self,
        video: Media,
        segments: Sequence[tuple[float, float]] | None = None,
        duration: float | None = None,
        **search: Any,
    ) -> list[Event]:
        """What happens when, in order; or what happens in each of these `segments`, in seconds.

        Stored features need their video's `duration`.
        """
        narrator = EventGenerator(self, replace(self.decoding, **search))
        return _or_raise(next(narrator.stream([Video(video, duration, segments)], 1)))

    def ground(self, image: Media, sentence: str) -> list[Region]:
        """A box for each phrase of `sentence` that names something to be seen."""
        grounder = Grounder(self)
        grounder.check_length(sentence)
        regions = self._of_one(image, lambda visual: grounder.phrases(visual, [[sentence]])[0][0])
        return list(map(Canvas.of(image).scaled, regions))

    def regions(
        self, image: Media, boxes: Sequence[Sequence[float]] | None = None, time: float | None = None
    ) -> list[Region]:
        """The image's regions with a phrase each; or a phrase for each of these `boxes`, at this second of a clip."""
        grounder = Grounder(self)

        def find(visual: VisualFeatures) -> list[Region]:
            canvas = Canvas.of(image)
            if boxes is None:
                return list(map(canvas.scaled, grounder.regions(visual)[0]))
            moment = 0.5 if time is None or not canvas.duration else min(1, max(0, time / canvas.duration))
            return list(map(canvas.scaled, grounder.names(visual, list(map(canvas.shares, boxes)), moment)))

        return self._of_one(image, find)

    @torch.no_grad()
    def _of_one(self, image: Media, work: Callable[[VisualFeatures], Result]) -> Result:
        ((_, result),) = in_batches([(image, None)], self.image_processor, lambda inputs, _: [work(self.see(inputs))], 1)
        return _or_raise(result)

    def explain(self, image: Media, text: str | None = None, method: Method | None = None) -> Explanation:
        """Where, and in a clip when, the model finds each word of `text`, or of its own caption."""
        return explain(self, image, self.caption(image)[0].text if text is None else text, method)

    def find(self, query: str, folder: str | PathLike[str], count: int = 10, batch_size: int | None = None) -> Found:
        """The files in `folder` that best match `query`. An index is kept, so only new files are read."""
        return search_folder(self, query, Path(folder), count, batch_size)

    def answer(
        self, images: Media | Iterable[Media], questions: str | Iterable[str], *, batch_size: int | None = None
    ) -> list[Answer]:
        """One answer for each image and its question. One image may have many questions, or many images one."""
        shown, asked = _listed(images), _listed(questions)
        if len(shown) != len(asked) and 1 not in (len(shown), len(asked)):
            raise UserError(
                f"there are {len(shown)} images for {len(asked)} questions; give one for each, or one for all"
            )
        shown, asked = shown * (len(asked) if len(shown) == 1 else 1), asked * (len(shown) if len(asked) == 1 else 1)
        by_image = defaultdict(list)
        for place, image in enumerate(shown):
            by_image[fspath(image) if isinstance(image, str | PathLike) else id(image)].append(place)
        jobs = ((shown[places[0]], [asked[place] for place in places]) for places in by_image.values())
        answers = chain.from_iterable(map(_or_raise, self.stream_answers(jobs, batch_size)))
        by_place = dict(zip(chain.from_iterable(by_image.values()), answers, strict=True))
        return [by_place[place] for place in range(len(shown))]

    def stream_answers(
        self, jobs: Iterable[tuple[Media, Sequence[str]]], batch_size: int | None = None
    ) -> Iterator[list[Answer] | BadSample]:
        """For each image with its questions, the answers, or the reason that there are none."""
        results = in_batches(jobs, self.image_processor, partial(answer_batch, self), batch_size or self.batch_size)
        return (answers for _, answers in results)

    def learn_answers(self, counts: Mapping[str, int]) -> None:
        """Get a classifier over these answers, beginning from how common each is; with none, write answers."""
        if self.answers is None or set(self.answers) != set(counts):
            self.answers = list(counts)
            self.unified.new_answer_head([math.log(count) for count in counts.values()])

    def keep_only(self, *, answers: bool = False, embedder: bool = False, marks: LocationTokens | None = None) -> None:
        """Before training: have these heads and no other, since one that is not trained falls behind the rest."""
        spec = self.network.spec
        if self.answers is not None and not answers:
            self.answers = None
            self.unified.new_answer_head([])
        if embedder != spec.embeds:
            self.unified.keep_embedder(embedder)
        if marks != spec.marks:
            self.unified.new_marks(marks)
        self.topics = []
        self.network.new_topic_head(0)

    def scripts(self, axes: Sequence[str], task: str, recipe: str) -> Scripts:
        """For writing marks along one of these sets of axes."""
        marks = self.network.spec.marks
        if not (marks and marks.axes in axes):
            raise UserError(f"this model has not learned to {task}; finetune it with `vlp finetune {recipe}`")
        return Scripts(marks, self.vocabulary, self.positions, self.max_phrase_length)

    def see(self, inputs: Inputs) -> VisualFeatures:
        return self.network.see(map_tensors(lambda tensor: tensor.to(self.device, non_blocking=True), inputs))

    def search(
        self,
        visual: VisualFeatures,
        decoding: Decoding,
        prompts: list[list[list[int]]] | None = None,
        seeds: list[int] | None = None,
        constraints: Constraints | None = None,
    ) -> list[list[list[Hypothesis]]]:
        prompted = max((len(prompt) for groups in prompts or () for prompt in groups), default=0)
        positions = self.positions
        overlong_prompt = prompted > longest_prompt(positions) and decoding.max_length + prompted > positions
        if decoding.max_length > positions or overlong_prompt:
            raise UserError(f"max_length must be at most {positions}, this model's positions, less those of a prefix")
        return search(self.network, visual, self.vocabulary, decoding, prompts, seeds, constraints, positions)


def _in_pixels(captions: list[Caption], image: Media) -> list[Caption]:
    if not any(caption.regions for caption in captions):
        return captions
    canvas = Canvas.of(image)
    return [caption._replace(regions=list(map(canvas.scaled, caption.regions))) for caption in captions]


def _listed(one_or_many: Any) -> list[Any]:
    single = isinstance(one_or_many, str | bytes | Features) or not isinstance(one_or_many, Iterable)
    return [one_or_many] if single else list(one_or_many)


def _or_raise(result: Result | BadSample) -> Result:
    if isinstance(result, BadSample):
        raise result
    return result
