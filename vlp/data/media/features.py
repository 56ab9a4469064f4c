"""Stored features stand in for pixels, with one row for each region of an image or each frame of a clip."""

import base64
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib.npyio import NpzFile

from vlp.errors import BadSample, UserError, some

log = logging.getLogger(__name__)

MAX_BYTES = 256 << 20  # This limits one unpacked file, and one line of a table.

# Exports of bottom-up-attention and its ports use these names. The first that is present counts.
FEATURE_KEYS = ("features", "feat", "feats", "x", "arr_0")
BOX_KEYS = ("boxes", "bbox", "bboxes", "norm_bb")
WIDTH_KEYS = ("image_w", "img_w", "image_width", "width")
HEIGHT_KEYS = ("image_h", "img_h", "image_height", "height")
WHERE_BOXES_GO = "store the boxes in each .npz file, or in a folder NAME_box beside the features' NAME_att"

_COLUMNS = ("image_id", "image_w", "image_h", "num_boxes", "boxes", "features")
_TOO_LARGE = f"the features take more than {MAX_BYTES >> 20} MiB"
_LARGEST_FRACTION = 1.5  # Detectors overshoot the image a little. Coordinates beyond this are pixels.


class Features(NamedTuple):
    """These are the stored features of one image or clip, as they were read."""

    values: np.ndarray  # float32 [n, width]
    boxes: np.ndarray | None  # float32 [n, 4]: x0, y0, x1, y1, from 0 to 1 of the image
    flow_width: int = 0  # This many of the last columns are a second stream, such as optical flow.
    boxes_from_folder: bool = False  # This says that the boxes came from a folder beside that of the features.


class FeatureWidths(NamedTuple):
    """This describes a data set's stored features, so that a model can be built to take them."""

    total: int
    flow: int = 0
    has_boxes: bool = False


def with_flow(frames: Features, flow: np.ndarray) -> Features:
    """Return the frames' features, each extended by the row of `flow` that is nearest in time."""
    count = len(frames.values)
    nearest = ((np.arange(count) + 0.5) * len(flow) / count).astype(int)
    return frames._replace(values=np.hstack([frames.values, flow[nearest]]), flow_width=flow.shape[1])


def read_features(source: Path | bytes) -> Features:
    """Return the features in a `.npy` or `.npz` file. Nothing is ever unpickled.

    Their boxes are in the `.npz` file, or for `NAME_att/42.npz` in `NAME_box/42.npy`, as in `cocobu_att`.
    """
    with _loaded(source) as stored:
        features = _from_archive(stored) if isinstance(stored, NpzFile) else Features(_rows(stored, "features"), None)
    if features.boxes is None and isinstance(source, Path) and (folder := _box_folder(source.absolute().parent)):
        boxes = _read_boxes(folder / f"{source.stem}.npy", len(features.values))
        return features._replace(boxes=boxes, boxes_from_folder=True)
    return features


@contextmanager
def _loaded(source: Path | bytes) -> Iterator[Any]:
    try:
        if (len(source) if isinstance(source, bytes) else source.stat().st_size) > MAX_BYTES:
            raise BadSample(_TOO_LARGE)
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            yield np.load(file, allow_pickle=False)
    except BadSample:
        raise
    except Exception as error:  # Damaged files raise nearly every type from inside NumPy and zipfile.
        reason = "not a whole .npy or .npz file of numbers (pickled objects are never loaded)"
        raise BadSample(getattr(error, "strerror", None) or reason) from None


def _box_folder(feature_folder: Path) -> Path | None:
    """Return the folder of boxes beside a folder of features, or beside the one that it links to."""
    candidates = (
        folder.with_name(folder.name.removesuffix("_att") + ending)
        for folder in (feature_folder, feature_folder.resolve())
        if folder.name.endswith("_att")
        for ending in ("_box_relative", "_box")
    )
    return next((folder for folder in candidates if folder.is_dir()), None)


def _read_boxes(path: Path, count: int) -> np.ndarray:
    """Return the boxes in a file that has no image size. Pixels are scaled by the area that the boxes cover."""
    try:
        with _loaded(path) as stored:
            boxes = _one_box_each(_rows(stored, "boxes"), count)
        if boxes.max() > _LARGEST_FRACTION:
            _report_estimated_sizes(path.parent)
        right, bottom = boxes[:, 2:].max(axis=0).tolist()
        return _fractions(boxes, (right, bottom))
    except BadSample as fault:
        raise BadSample(f"its boxes, {path}: {fault}") from None


@cache
def _report_estimated_sizes(folder: Path) -> None:
    log.warning(
        "%s holds pixels but no image sizes, so each image is taken to end where its boxes do; "
        "for exact places, store the boxes from 0 to 1 in %s_relative",
        folder,
        folder.name.removesuffix("_relative"),
    )


def _one_box_each(boxes: np.ndarray, count: int) -> np.ndarray:
    boxes = boxes[:, :4]  # Some exports append each box's size.
    if boxes.shape != (count, 4):
        raise BadSample(f"the boxes have shape {list(boxes.shape)}, not [{count}, 4]")
    return boxes


class RegionTable:
    """This reads the TSV of bottom-up-attention (Anderson et al. 2018), one image at a time.

    It holds only where each line starts, and no open file, so loader workers can share it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb", buffering=1 << 20) as file:
                self._offsets = dict(_line_offsets(file))
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}") from None
        if not self._offsets:
            raise UserError(f"{path} is not a table of region features; give a TSV of {', '.join(_COLUMNS)}")

    def __contains__(self, image_id: int | str) -> bool:
        return _key(image_id) in self._offsets

    def __getitem__(self, image_id: int | str) -> Features:
        if image_id not in self:
            raise BadSample(f"{self.path.name} has no line for this image")
        with self.path.open("rb") as file:
            file.seek(self._offsets[_key(image_id)])
            line = file.readline(MAX_BYTES + 1)
        if len(line) > MAX_BYTES:
            raise BadSample(_TOO_LARGE)
        return _from_line(line)


def _key(image_id: int | str) -> str:
    """Return a key that is the same for 42, "42" and COCO's "000000000042"."""
    text = str(image_id)
    return text.lstrip("0") if text.isdecimal() else text


def _line_offsets(file: BinaryIO) -> Iterator[tuple[str, int]]:
    while head := file.readline(1024):
        image_id, tab, _ = head.partition(b"\t")
        if tab:
            yield _key(image_id.decode("utf-8-sig", "replace")), file.tell() - len(head)
        while head and not head.endswith(b"\n"):  # Read in pieces, since a wrong file may be one endless line.
            head = file.readline(1 << 20)


def _from_line(line: bytes) -> Features:
    fields = line.rstrip(b"\r\n").split(b"\t")
    if len(fields) != len(_COLUMNS):
        raise BadSample(f"the line has {len(fields)} columns, not {', '.join(_COLUMNS)}")
    try:
        size, count = (float(fields[1]), float(fields[2])), int(fields[3])
        boxes, values = (np.frombuffer(base64.b64decode(field, validate=True), "<f4") for field in fields[4:])
    except ValueError:
        raise BadSample("the line is damaged or cut off") from None
    if count < 1 or boxes.size != 4 * count or values.size % count:
        raise BadSample(f"num_boxes is {count}, with {boxes.size:,} coordinates and {values.size:,} feature values")
    values = _rows(values.reshape(count, -1), "features")
    boxes = _rows(boxes.reshape(-1, 4), "boxes")
    return Features(values, _fractions(boxes, size))


def _from_archive(archive: NpzFile) -> Features:
    if archive.zip and sum(member.file_size for member in archive.zip.infolist()) > MAX_BYTES:
        raise BadSample(_TOO_LARGE)
    values, boxes, width, height = (
        next((archive[key] for key in keys if key in archive), None)
        for keys in (FEATURE_KEYS, BOX_KEYS, WIDTH_KEYS, HEIGHT_KEYS)
    )
    if values is None:
        raise BadSample(f"no array is named {' or '.join(FEATURE_KEYS)}; the file has {some(archive) or 'none'}")
    if boxes is None:
        frames = Features(_rows(values, "features"), None)
        return with_flow(frames, _rows(archive["flow"], "flow features")) if "flow" in archive else frames
    boxes = _rows(boxes, "boxes")
    if values.ndim == 2 and len(values) != len(boxes) == values.shape[1]:
        values = values.T  # OpenVQA stores [width, n].
    values = _rows(values, "features")
    boxes = _one_box_each(boxes, len(values))
    size = None if width is None or height is None else (float(width.item()), float(height.item()))
    return Features(values, _fractions(boxes, size))


def _rows(array: np.ndarray, name: str) -> np.ndarray:
    """Return a float32 [n, width] copy, or raise `BadSample` unless the array holds finite numbers."""
    if array.dtype.kind not in "fiu":
        raise BadSample(f"the {name} are {array.dtype}, not real numbers")
    if not array.size:
        raise BadSample(f"the {name} are empty")
    if array.ndim not in (1, 2):
        raise BadSample(f"the {name} have shape {list(array.shape)}, not [n, width]")
    with np.errstate(over="ignore"):
        rows = np.array(array, dtype=np.float32, order="C", ndmin=2)
    if not np.isfinite(rows).all():
        raise BadSample(f"the {name} hold NaN or infinity")
    return rows


def _fractions(boxes: np.ndarray, size: tuple[float, float] | None) -> np.ndarray:
    """Return boxes from 0 to 1. Those in pixels are divided by the image's width and height in `size`."""
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise BadSample("the boxes are not x0, y0, x1, y1: one ends before it starts")
    if boxes.max() > _LARGEST_FRACTION:
        if size is None:
            raise BadSample("the boxes are in pixels; store image_w and image_h with them, or scale them to 0..1")
        if not all(0 < side < np.inf for side in size):
            raise BadSample(f"the image's size is given as {size[0]:g} × {size[1]:g}")
        boxes = boxes / np.array([*size, *size], dtype=np.float32)
    return boxes.clip(0, 1)
