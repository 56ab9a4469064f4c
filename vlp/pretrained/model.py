"""A network with its vocabulary and decoding settings."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike
from typing import Any, NamedTuple, TypeVar

import torch
from PIL import Image

from vlp.data.batch import map_tensors
from vlp.data.media import Media, by_suffix
from vlp.data.tokenizer import Tokenizer
from vlp.data.viewer import Viewer
from vlp.data.visual import Inputs, Pixels, Visual, join
from vlp.errors import BadSample, UserError
from vlp.models.unified import Unified
from vlp.search import Decoding, Hypothesis, Vocabulary, search
from vlp.system import usable_cores

Job = TypeVar("Job")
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

    @property
    def device(self) -> torch.device:
        return self.network.head.bias.device

    @property
    def viewer(self) -> Viewer:
        blueprint = self.network.blueprint
        feature_width = None if blueprint.tower else blueprint.visual_width
        return Viewer(blueprint.config.image_size, blueprint.config.frames, blueprint.resize_to, feature_width)

    def caption(
        self, images: Media | Iterable[Media], *, batch_size: int | None = None, seed: int = 0, **decoding: Any
    ) -> list[Caption]:
        """One caption for each path or PIL image. `decoding` overrides the model's settings, as in `beam_size=5`."""
        single = isinstance(images, str | bytes | PathLike | Image.Image) or not isinstance(images, Iterable)
        results = self.stream([images] if single else images, batch_size=batch_size, seed=seed, **decoding)  # type: ignore[arg-type]
        return [or_raise(result) for _, result in results]

    def stream(
        self, images: Iterable[Media], *, batch_size: int | None = None, seed: int = 0, **decoding: Any
    ) -> Iterator[tuple[Media, Caption | BadSample]]:
        """Each image with its caption, or with the reason that it has none, holding one batch at a time."""
        settings = replace(self.decoding, **decoding)
        return self._in_batches(
            images, lambda image: image, lambda inputs, _: self.describe(inputs, settings, seed), batch_size
        )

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
        shape, specials = self.network.blueprint.stack, self.tokenizer.specials
        if decoding.max_length > shape.positions:
            raise UserError(f"max_length must be at most {shape.positions}, the positions that this model has")
        vocabulary = Vocabulary(specials.start, specials.end, self.tokenizer.unwritable(shape.vocabulary))
        return search(self.network, visual, vocabulary, decoding, prompts, seeds)

    def _in_batches(
        self,
        jobs: Iterable[Job],
        media_of: Callable[[Job], Media],
        work: Callable[[Inputs, list[Job]], list[Result]],
        batch_size: int | None,
    ) -> Iterator[tuple[Job, Result | BadSample]]:
        """Run `work` on batches of jobs, while threads decode the next batch's files."""
        size = batch_size or max(4, (32 if self.device.type == "cpu" else 128) // self.viewer.frames)
        remaining = iter(jobs)
        with ThreadPoolExecutor(usable_cores()) as pool:
            ahead = [(job, pool.submit(self._view, media_of(job))) for job in islice(remaining, size)]
            while ahead:
                batch, views = [job for job, _ in ahead], [view.result() for _, view in ahead]
                ahead = [(job, pool.submit(self._view, media_of(job))) for job in islice(remaining, size)]
                results: list[Any] = list(views)
                for kind in {_kind(view) for view in views} - {None}:  # images and clips make separate batches
                    places = [place for place, view in enumerate(views) if _kind(view) == kind]
                    done = work(join([results[place] for place in places]), [batch[place] for place in places])
                    for place, result in zip(places, done, strict=True):
                        results[place] = result
                yield from zip(batch, results, strict=True)

    def _view(self, media: Media) -> Inputs | BadSample:
        try:
            return self.viewer(by_suffix(media))
        except BadSample as fault:
            return BadSample(f"{media}: {fault}") if isinstance(media, str | PathLike) else fault


def or_raise(result: Result | BadSample) -> Result:
    if isinstance(result, BadSample):
        raise result
    return result


def _kind(view: Inputs | BadSample) -> tuple[bool, int] | None:
    if isinstance(view, BadSample):
        return None
    return (True, view.values.shape[1]) if isinstance(view, Pixels) else (False, view.times is None)


def _checksum(values: torch.Tensor) -> int:
    return zlib.crc32(values[0].contiguous().view(torch.uint8).cpu().numpy())  # the first frame or part: never padding
