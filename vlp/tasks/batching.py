"""From a stream of images to batches, and back to one result each."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from io import IOBase
from itertools import islice
from os import PathLike
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from vlp.data.media.features import Features
from vlp.data.media.images import Array
from vlp.data.media.processor import ImageProcessor
from vlp.data.media.sources import Chunks, Clip, Deferred, Media, by_suffix
from vlp.data.media.tensors import Inputs, Pixels, VisualFeatures, join
from vlp.errors import BadSample, UserError
from vlp.system import usable_cores

Job = TypeVar("Job")
Result = TypeVar("Result")

_MEDIA_TYPES = (str, PathLike, bytes, Image.Image, Array, Clip, Features, Chunks, Deferred, Pixels, VisualFeatures)


def in_batches(
    jobs: Iterable[tuple[Media, Job]],
    image_processor: ImageProcessor,
    work: Callable[[Inputs, list[Job]], list[Result]],
    batch_size: int,
) -> Iterator[tuple[Job, Result | BadSample]]:
    """Run `work` on batches of jobs, in order, while threads decode the next batch. Memory holds two batches."""
    remaining = iter(jobs)
    with ThreadPoolExecutor(usable_cores()) as pool:

        def start_decoding() -> list[tuple[Job, Future[Inputs | BadSample]]]:
            return [(job, pool.submit(_decode, image_processor, media)) for media, job in islice(remaining, batch_size)]

        decoding = start_decoding()
        while decoding:
            batch = [job for job, _ in decoding]
            decoded = [future.result() for _, future in decoding]
            decoding = start_decoding()
            yield from zip(batch, _results(batch, decoded, work), strict=True)


def as_iterable(one_or_many: Any) -> Iterable[Any]:
    """Return the images or questions that a caller gave, which may be a single one. An iterator is not read yet."""
    return one_or_many if _is_several(one_or_many) else [one_or_many]


def as_list(one_or_many: Any) -> list[Any]:
    return list(as_iterable(one_or_many))


def single_image(image: Any) -> Media:
    """Return the image for a task that takes only one. It may come as a batch of one."""
    images = as_list(image)
    if len(images) != 1:
        raise UserError(f"this takes one image at a time, not {len(images)}; call it for each")
    return images[0]


def as_media(image: Any) -> Media:
    """Return what a caller gave as an image, a clip or features. Raise `BadSample` if it is none of these."""
    if isinstance(image, np.generic):  # A path out of a NumPy array would otherwise pass for an array of pixels.
        image = image.item()
    if not isinstance(image, _MEDIA_TYPES):
        given = "None" if image is None else f"a value of type {type(image).__name__}"
        raise BadSample(f"{given} is not an image; give a path, bytes, a PIL image, a NumPy array or a torch tensor")
    return by_suffix(image)


def or_raise(result: Result | BadSample) -> Result:
    if isinstance(result, BadSample):
        raise result
    return result


def naming(media: Media, fault: BadSample) -> BadSample:
    """Return the fault with the name of its file in front, if `media` is a path."""
    return BadSample(f"{media}: {fault}") if isinstance(media, str | PathLike) else fault


def _is_several(given: Any) -> bool:
    """Say whether a value is a collection of images or questions. Of arrays of pixels, only one with four axes is."""
    if isinstance(given, Array):
        if len(given.shape) == 1:  # A column of paths or of questions may be a NumPy array or a pandas Series.
            return not isinstance(given, Tensor) and np.asarray(given).dtype.kind in "OUST"
        return len(given.shape) == 4
    return isinstance(given, Iterable) and not isinstance(given, (*_MEDIA_TYPES, Mapping, IOBase))


def _decode(image_processor: ImageProcessor, media: Media) -> Inputs | BadSample:
    try:
        return image_processor(as_media(media))
    except BadSample as fault:
        return naming(media, fault)


def _results(
    jobs: list[Job], decoded: list[Inputs | BadSample], work: Callable[[Inputs, list[Job]], list[Result]]
) -> list[Result | BadSample]:
    """Return each job's result, or its fault. Images and clips are worked on as separate batches."""
    results: dict[int, Result | BadSample] = {}
    by_kind: dict[object, dict[int, Inputs]] = defaultdict(dict)
    for place, inputs in enumerate(decoded):
        if isinstance(inputs, BadSample):
            results[place] = inputs
        else:
            by_kind[_kind(inputs)][place] = inputs
    for batch in by_kind.values():
        batch_results = work(join(list(batch.values())), [jobs[place] for place in batch])
        results.update(zip(batch, batch_results, strict=True))
    return [results[place] for place in range(len(jobs))]


def _kind(inputs: Inputs) -> tuple[str, int]:
    """Return a key that is equal for the inputs that may share a batch."""
    if isinstance(inputs, Pixels):
        return "pixels", inputs.frames
    return "features", inputs.times is None
