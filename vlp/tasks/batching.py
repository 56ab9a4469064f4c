"""From a stream of images to batches, and back to one result each."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from os import PathLike
from typing import Any, TypeVar

from vlp.data.media.features import Features
from vlp.data.media.processor import ImageProcessor
from vlp.data.media.sources import Media, by_suffix
from vlp.data.media.tensors import Inputs, Pixels, join
from vlp.errors import BadSample
from vlp.system import usable_cores

Job = TypeVar("Job")
Result = TypeVar("Result")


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


def as_list(one_or_many: Any) -> list[Any]:
    """Return a list of images or of questions, also where a single one was given."""
    is_single = isinstance(one_or_many, str | bytes | Features) or not isinstance(one_or_many, Iterable)
    return [one_or_many] if is_single else list(one_or_many)


def or_raise(result: Result | BadSample) -> Result:
    if isinstance(result, BadSample):
        raise result
    return result


def naming(media: Media, fault: BadSample) -> BadSample:
    """Return the fault with the name of its file in front, if `media` is a path."""
    return BadSample(f"{media}: {fault}") if isinstance(media, str | PathLike) else fault


def _decode(image_processor: ImageProcessor, media: Media) -> Inputs | BadSample:
    try:
        return image_processor(by_suffix(media))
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
            kind = (
                ("pixels", inputs.values.shape[1]) if isinstance(inputs, Pixels) else ("features", inputs.times is None)
            )
            by_kind[kind][place] = inputs
    for batch in by_kind.values():
        results.update(zip(batch, work(join(list(batch.values())), [jobs[place] for place in batch]), strict=True))
    return [results[place] for place in range(len(jobs))]
