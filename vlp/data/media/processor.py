"""From an image, a clip or stored features to what the model takes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from vlp.data.media.features import WHERE_BOXES_GO, Features
from vlp.data.media.images import refuse_a_strip
from vlp.data.media.sources import Media, Present, pictures, present
from vlp.data.media.tensors import Inputs, Pixels, VisualFeatures, even_times, whole_boxes
from vlp.data.records import Box
from vlp.errors import BadSample

log = logging.getLogger(__name__)

# Captions name sides, colours and things at the edge. So crops are mild, and there is no flip or change of hue.
SMALLEST_CROP = 0.85  # of each side
MAX_STORED_FRAMES = 32
WHOLE: Box = (0.0, 0.0, 1.0, 1.0)


@dataclass(frozen=True)
class ImageProcessor:
    """Squeezes the whole picture into a square, or with `resize_to` takes the middle of it, as GIT does."""

    size: int
    frames: int = 1  # of a clip
    resize_to: int | None = None  # the shorter side before the middle is cut out
    feature_width: int | None = None  # for a model that takes stored features, and has no tower
    trained_on_boxes: bool = False  # whether the model's record says that its stored features had boxes
    relates_boxes: bool = False  # whether its attention rests on the boxes' geometry

    def __call__(self, media: Media, random: np.random.Generator | None = None) -> Inputs:
        """With `random`, the crop and the moments of the frames vary, for training."""
        media = present(media)
        if media is None:
            return self.blank()
        if isinstance(media, Pixels | VisualFeatures):
            return media
        if isinstance(media, Features):
            return self._stored(self._with_known_boxes(media))
        at = np.array(even_times(self.frames))
        if random is None:
            return self.pixels(media, at.tolist())
        at += (random.random(self.frames) - 0.5) / self.frames
        return self.pixels(media, at.tolist(), random_crop(random))

    def pixels(self, media: Present, at: Sequence[float], crop: Box = WHOLE) -> Pixels:
        """An image, or a clip's frames at these fractions."""
        if self.feature_width:
            raise BadSample("this model takes stored features, not pixels")
        frames = [self._fit(image, crop) for image in pictures(media, at, None if self.resize_to else self.size)]
        return Pixels((torch.cat(frames) if len(frames) > 1 else frames[0])[None])

    def frames_of(self, features: Features, at: Sequence[float] | np.ndarray) -> VisualFeatures:
        """The rows at these fractions, as a clip."""
        rows = self._checked(features)[(np.asarray(at) * len(features.values)).astype(int)]
        return VisualFeatures(
            torch.from_numpy(rows)[None], whole_boxes(1, len(at)), torch.tensor([even_times(len(at))])
        )

    def blank(self) -> Inputs:
        """Stands in where there is no picture, or no readable sample."""
        if self.feature_width:
            return self._stored(Features(np.zeros((1, self.feature_width), np.float32), None))
        return Pixels(torch.zeros(1, self.frames, self.size, self.size, 3, dtype=torch.uint8))

    def window(self, width: int, height: int) -> Box:
        """The part of a picture of this size that the model sees."""
        if not self.resize_to:
            return WHOLE
        across, down = (min(width, height) * self.size / self.resize_to / side / 2 for side in (width, height))
        return 0.5 - across, 0.5 - down, 0.5 + across, 0.5 + down

    def _with_known_boxes(self, features: Features) -> Features:
        """Return the features with boxes as the model had them in training, and refuse those that lack them."""
        if self.trained_on_boxes:
            if features.boxes is None:
                raise BadSample(f"the model was trained on regions with boxes, and these have none; {WHERE_BOXES_GO}")
            return features
        if features.boxes_from_folder:  # A model that had read this folder in training would say so.
            features = features._replace(boxes=None)
        if self.relates_boxes and features.boxes is None:
            _report_missing_boxes()
        return features

    def _stored(self, features: Features) -> VisualFeatures:
        """To a model of clips, rows with no boxes are frames."""
        if features.boxes is None and self.frames > 1:
            count = min(max(len(features.values), self.frames), max(MAX_STORED_FRAMES, self.frames))
            return self.frames_of(features, even_times(count))
        values = torch.tensor(self._checked(features))[None]
        return VisualFeatures(
            values, whole_boxes(*values.shape[:2]) if features.boxes is None else torch.tensor(features.boxes)[None]
        )

    def _checked(self, features: Features) -> np.ndarray:
        if (width := features.values.shape[1]) != self.feature_width:
            takes = f"features of width {self.feature_width}" if self.feature_width else "pixels"
            raise BadSample(f"these features have width {width}, but the model takes {takes}")
        return features.values

    def _fit(self, image: Image.Image, crop: tuple[float, ...]) -> Tensor:
        pixels = torch.from_numpy(np.array(image))  # [height, width, 3]
        left, top, right, bottom = (round(edge * side) for edge, side in zip(crop, image.size * 2, strict=True))
        pixels = pixels[top:bottom, left:right]
        if not self.resize_to:
            return _resized(pixels, self.size, self.size)
        shorter = min(pixels.shape[:2])
        refuse_a_strip(*pixels.shape[:2])
        height, width = (self.resize_to * side // shorter for side in pixels.shape[:2])
        top, left = (height - self.size) // 2, (width - self.size) // 2
        return _resized(pixels, height, width)[:, top : top + self.size, left : left + self.size]


@cache
def _report_missing_boxes() -> None:
    log.warning("this model relates regions' boxes but runs without any; to train it with them, %s", WHERE_BOXES_GO)


def random_crop(random: np.random.Generator) -> Box:
    narrower, lower, across, down = random.random(4).tolist()
    spare_width, spare_height = narrower * (1 - SMALLEST_CROP), lower * (1 - SMALLEST_CROP)
    left, top = across * spare_width, down * spare_height
    return left, top, left + 1 - spare_width, top + 1 - spare_height


def _resized(pixels: Tensor, height: int, width: int) -> Tensor:
    """[1, height, width, 3]. On channels-last bytes torch's resize is vectorised, and agrees with Pillow's."""
    batch = pixels.contiguous()[None]
    if batch.shape[1:3] == (height, width):
        return batch
    return interpolate(batch.permute(0, 3, 1, 2), (height, width), mode="bicubic", antialias=True).permute(0, 2, 3, 1)
