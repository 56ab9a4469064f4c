"""A network with its vocabulary and decoding settings."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from os import PathLike, fspath
from typing import Any, NamedTuple, TypeVar

import torch

from vlp.data.batch import map_tensors
from vlp.data.features import Features
from vlp.data.media import Media
from vlp.data.sentences import QuestionWriter
from vlp.data.tokenizer import Tokenizer
from vlp.data.viewer import Viewer
from vlp.data.visual import Inputs, Visual
from vlp.errors import BadSample, UserError
from vlp.models.unified import Unified
from vlp.pretrained.answering import Answer, answer_batch
from vlp.pretrained.batching import in_batches
from vlp.search import Decoding, Hypothesis, Vocabulary, search

Result = TypeVar("Result")


class Caption(NamedTuple):
    text: str
    confidence: float  # the geometric mean of its tokens' probabilities


@dataclass(repr=False, eq=False)
class Model:
    network: Unified
    tokenizer: Tokenizer
    decoding: Decoding
    preset: str
    answers: list[str] | None = None  # the classifier's; empty where answers are written; None where it has none

    @property
    def device(self) -> torch.device:
        return self.network.head.bias.device

    @property
    def viewer(self) -> Viewer:
        blueprint = self.network.blueprint
        feature_width = None if blueprint.tower else blueprint.visual_width
        return Viewer(blueprint.config.image_size, blueprint.config.frames, blueprint.resize_to, feature_width)

    @property
    def vocabulary(self) -> Vocabulary:
        specials, size = self.tokenizer.specials, self.network.blueprint.stack.vocabulary
        return Vocabulary(specials.start, specials.end, self.tokenizer.unwritable(size))

    @property
    def question_writer(self) -> QuestionWriter:
        return QuestionWriter(self.tokenizer, self.network.blueprint.config.max_tokens, written=not self.answers)

    @property
    def batch_size(self) -> int:
        """Enough to keep the device busy."""
        return max(4, (32 if self.device.type == "cpu" else 128) // self.viewer.frames)

    def caption(
        self, images: Media | Iterable[Media], *, batch_size: int | None = None, seed: int = 0, **decoding: Any
    ) -> list[Caption]:
        """One caption for each path or PIL image. `decoding` overrides the model's settings, as in `beam_size=5`."""
        results = self.stream(_listed(images), batch_size=batch_size, seed=seed, **decoding)
        return [_or_raise(result) for _, result in results]

    def stream(
        self, images: Iterable[Media], *, batch_size: int | None = None, seed: int = 0, **decoding: Any
    ) -> Iterator[tuple[Media, Caption | BadSample]]:
        """Each image with its caption, or with the reason that it has none, holding one batch at a time."""
        settings = replace(self.decoding, **decoding)
        jobs = ((image, image) for image in images)
        return in_batches(
            jobs, self.viewer, lambda inputs, _: self.describe(inputs, settings, seed), batch_size or self.batch_size
        )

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
        results = in_batches(jobs, self.viewer, partial(answer_batch, self), batch_size or self.batch_size)
        return (answers for _, answers in results)

    def learn_answers(self, counts: Mapping[str, int]) -> None:
        """Get a classifier over these answers, beginning from how common each is; with none, write answers."""
        if self.answers is None or set(self.answers) != set(counts):
            self.answers = list(counts)
            self.network.new_answer_head([math.log(count) for count in counts.values()])

    def forget_answers(self) -> None:
        self.answers = None
        self.network.new_answer_head([])

    @torch.no_grad()
    def describe(self, inputs: Inputs, decoding: Decoding | None = None, seed: int = 0) -> list[Caption]:
        """Caption one batch that the viewer has prepared."""
        decoding = decoding or self.decoding
        # Seeded by its own content, an image gets the same sample wherever it stands.
        seeds = [seed % 2**31 << 32 | _checksum(one) for one in inputs[0]] if decoding.sample else None
        best = [groups[0][0] for groups in self.search(self.see(inputs), decoding, seeds=seeds)]
        return [Caption(self.tokenizer.decode(found.tokens), found.confidence) for found in best]

    def see(self, inputs: Inputs) -> Visual:
        return self.network.see(map_tensors(lambda tensor: tensor.to(self.device, non_blocking=True), inputs))

    def search(
        self,
        visual: Visual,
        decoding: Decoding,
        prompts: list[list[list[int]]] | None = None,
        seeds: list[int] | None = None,
    ) -> list[list[list[Hypothesis]]]:
        if decoding.max_length > (positions := self.network.blueprint.stack.positions):
            raise UserError(f"max_length must be at most {positions}, the positions that this model has")
        return search(self.network, visual, self.vocabulary, decoding, prompts, seeds)


def _listed(one_or_many: Any) -> list[Any]:
    single = isinstance(one_or_many, str | bytes | Features) or not isinstance(one_or_many, Iterable)
    return [one_or_many] if single else list(one_or_many)


def _or_raise(result: Result | BadSample) -> Result:
    if isinstance(result, BadSample):
        raise result
    return result


def _checksum(values: torch.Tensor) -> int:
    return zlib.crc32(
        values[0].contiguous().view(torch.uint8).cpu().numpy().data
    )  # the first frame or part: never padding
