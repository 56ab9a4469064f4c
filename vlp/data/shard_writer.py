"""Writing captioned images as WebDataset shards, laid out as img2dataset's are."""

import io
import json
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from PIL import ExifTags, Image

from vlp.data.images import open_image
from vlp.data.samples import Captioned
from vlp.errors import BadSample, UserError
from vlp.system import usable_cores

FORMAT_VERSION = 1
JPEG_QUALITY = 95
_MAX_JPEG_SIDE = 65_500
_UNFINISHED = ".unfinished-"

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Encoded:
    """A sample that is ready for a shard."""

    sample: Captioned
    jpeg: bytes


def to_jpeg(data: bytes, max_side: int) -> bytes:
    """An image file as an upright JPEG with a shorter side of at most `max_side`: the same bytes, if it is one."""
    if _is_ordinary_jpeg(data, max_side):
        open_image(data, min_side=1)  # the smallest scale still reads every byte
        return data
    image = open_image(data, min_side=max_side)
    scale = min(max_side / min(image.size), _MAX_JPEG_SIDE / max(image.size))
    if scale < 1:
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        image = image.resize(size, Image.Resampling.LANCZOS)
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=JPEG_QUALITY, comment=b"")
    return jpeg.getvalue()


def _is_ordinary_jpeg(data: bytes, max_side: int) -> bool:
    try:
        with Image.open(io.BytesIO(data), formats=["JPEG"]) as image:
            upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
            return upright and image.mode in ("RGB", "L") and min(image.size) <= max_side
    except Exception:  # the decoder will say what is wrong
        return False


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result | BadSample]:
    """Each item's result or its fault, in order. Threads run only a little ahead, so memory stays bounded."""

    def attempt(item: Item) -> Result | BadSample:
        try:
            return work(item)
        except BadSample as error:
            return error

    threads = usable_cores()
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result | BadSample]] = deque()
        for item in items:
            pending.append(pool.submit(attempt, item))
            if len(pending) > 4 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def write_shards(samples: Iterable[Encoded], output: Path, samples_per_shard: int) -> list[int]:
    """Write `00000.tar`, `00000_stats.json` and so on, and return how many samples each shard holds.

    They are written in a hidden folder and moved into `output` only at the end. So an interrupted run leaves nothing
    that a training run could take for the whole data set, and the same command starts it again.
    """
    _refuse_existing_shards(output)
    output.mkdir(parents=True, exist_ok=True)
    for leftover in output.glob(f"{_UNFINISHED}*"):
        shutil.rmtree(leftover)
    with tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=output) as hidden:
        sizes: list[int] = []
        keyed = enumerate(samples)
        for first in keyed:
            batch = chain([first], islice(keyed, samples_per_shard - 1))
            sizes.append(_write_shard(batch, Path(hidden), f"{len(sizes):05d}"))
        _refuse_existing_shards(output)  # another run may have finished meanwhile
        for part in sorted(Path(hidden).iterdir(), reverse=True):  # shard 0 last, and each after its count
            part.rename(output / part.stem)
    return sizes


def _refuse_existing_shards(output: Path) -> None:
    if output.exists() and not output.is_dir():
        raise UserError(f"{output} is a file; give --output a folder")
    if shard := min(output.glob("*.tar"), default=None):
        raise UserError(f"{output} already holds shards ({shard.name}); remove them or choose another --output")


def _write_shard(keyed: Iterable[tuple[int, Encoded]], folder: Path, name: str) -> int:
    from webdataset import TarWriter  # it imports torch, for which `--help` and a mistyped flag should not wait

    size = 0
    with (folder / f"{name}.tar.part").open("wb") as stream:
        with TarWriter(stream, encoder=False, mtime=0) as tar:
            for key, encoded in keyed:
                tar.write({"__key__": f"{key:09d}", **_members(encoded)})
                size += 1
        stream.flush()
        os.fsync(stream.fileno())
    stats = {"format_version": FORMAT_VERSION, "count": size, "successes": size}
    (folder / f"{name}_stats.json.part").write_text(json.dumps(stats) + "\n")
    return size


def _members(encoded: Encoded) -> dict[str, bytes]:
    sample = encoded.sample
    metadata = {"caption": sample.captions[0], "captions": sample.captions, "id": sample.id, "file": sample.file}
    return {
        "jpg": encoded.jpeg,
        "txt": " ".join(sample.captions[0].split()).encode(errors="replace"),  # JSON can hold half of an emoji
        "json": json.dumps(metadata, ensure_ascii=False).encode(errors="replace"),
    }
