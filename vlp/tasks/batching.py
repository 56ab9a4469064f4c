"""From a stream of files to batches and back, holding two batches at most."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from os import PathLike
from typing import Any, TypeVar

from vlp.data.media.sources import Media, by_suffix
from vlp.data.media.processor import ImageProcessor
from vlp.data.media.tensors import Inputs, Pixels, join
from vlp.errors import BadSample
from vlp.system import usable_cores

Job = TypeVar("Job")
Result = TypeVar("Result")


def in_batches(
    jobs: Iterable[tuple[Media, Job]], image_processor: ImageProcessor, work: Callable[[Inputs, list[Job]], list[Result]], size: int
) -> Iterator[tuple[Job, Result | BadSample]]:
    """Run `work` on batches of jobs, in order, while threads decode the next batch's files."""
    remaining = iter(jobs)
    with ThreadPoolExecutor(usable_cores()) as pool:

        def fetch() -> list[tuple[Job, Any]]:
            return [(job, pool.submit(_view, image_processor, media)) for media, job in islice(remaining, size)]

        ahead = fetch()
        while ahead:
            batch, results = [job for job, _ in ahead], [view.result() for _, view in ahead]
            ahead, kinds = fetch(), [_kind(view) for view in results]
            for kind in set(kinds) - {None}:  # images and clips make separate batches
                places = [place for place in range(len(batch)) if kinds[place] == kind]
                done = work(join([results[place] for place in places]), [batch[place] for place in places])
                for place, result in zip(places, done, strict=True):
                    results[place] = result
            yield from zip(batch, results, strict=True)


def _view(image_processor: ImageProcessor, media: Media) -> Inputs | BadSample:
    try:
        return image_processor(by_suffix(media))
    except BadSample as fault:
        return BadSample(f"{media}: {fault}") if isinstance(media, str | PathLike) else fault


def _kind(view: Inputs | BadSample) -> tuple[bool, int] | None:
    if isinstance(view, BadSample):
        return None
    return (True, view.values.shape[1]) if isinstance(view, Pixels) else (False, view.times is None)
