"""Shards of JPEGs to time with: the photographs of `$VLP_TEST_DATA/coco/val2017`, or else smoothed noise."""

import io
import os
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import webdataset
from PIL import Image


def jpegs(longer_side: int) -> list[bytes]:
    encoded = []
    for picture in _pictures():
        buffer, scale = io.BytesIO(), longer_side / max(picture.size)
        size = (256, 256) if longer_side == 256 else (round(picture.width * scale), round(picture.height * scale))
        picture.resize(size, Image.Resampling.LANCZOS).save(buffer, "JPEG", quality=95)  # img2dataset does the same.
        encoded.append(buffer.getvalue())
    return encoded


def write_shard(path: Path, count: int, longer_side: int) -> None:
    random = np.random.default_rng(0)
    with webdataset.TarWriter(str(path)) as writer:
        for number, jpeg in enumerate(islice(cycle(jpegs(longer_side)), count)):
            caption = " ".join(
                f"w{word}" for word in random.integers(1000, 30000, int(random.lognormal(np.log(12), 0.4)))
            )
            writer.write({"__key__": f"{number:09d}", "jpg": jpeg, "txt": caption, "json": {"caption": caption}})


def _pictures() -> list[Image.Image]:
    if folder := os.environ.get("VLP_TEST_DATA"):
        return [Image.open(path).convert("RGB") for path in sorted(Path(folder, "coco", "val2017").iterdir())]
    noise = np.random.default_rng(0).integers(256, size=(50, 90, 120, 3), dtype=np.uint8)
    return [Image.fromarray(pixels).resize((640, 480), Image.Resampling.BICUBIC) for pixels in noise]
