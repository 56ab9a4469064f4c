"""The image processor turns an image, a clip or stored features into the tensors that a model takes."""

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
from vlp.data.media.sources import Clip, Media, Present, pictures, present
from vlp.data.media.tensors import Inputs, Pixels, VisualFeatures, even_times, whole_boxes
from vlp.data.media.tiles import tile_boxes, tile_grid
from vlp.data.records import Box
from vlp.data.text.chat import ChatTemplate
from vlp.errors import BadSample

log = logging.getLogger(__name__)

# Captions name left and right, colours, and things at the edge, so crops are mild and nothing flips or changes hue.
SMALLEST_CROP = 0.85  # A random crop keeps at least this share of each side.
MAX_STORED_FRAMES = 32
WHOLE: Box = (0.0, 0.0, 1.0, 1.0)


@dataclass(frozen=True)
class ImageProcessor:
    """This resizes the whole image to a square of `size`. With `resize_to` it takes a centre crop, as GIT does."""

    size: int
    frames: int = 1  # This many frames are taken from a clip.
    resize_to: int | None = None  # The shorter side is resized to this before the centre crop.
    feature_width: int | None = None  # This is set if the model takes stored features and has no vision encoder.
    trained_on_boxes: bool = False  # This says that the stored features had boxes when the model was trained.
    relates_boxes: bool = False  # This says that the model's attention uses the geometry of the boxes.
    tiles: int = 1  # An image gives at most this many pictures: the tiles of a grid, and the whole.
    lanczos: bool = False
    chat: ChatTemplate | None = None
    visual_tokens: tuple[int, int] = (0, 0)  # A template has this many slots for a picture, and for a clip's frame.

    def __call__(self, media: Media, random: np.random.Generator | None = None) -> Inputs:
        """Return one sample as a batch of one. With `random`, the crop and the frames' times vary, for training."""
        media = present(media)
        if media is None:
            return self.blank()
        if isinstance(media, Pixels | VisualFeatures):
            return media
        if isinstance(media, Features):
            return self._stored(self._with_known_boxes(media))
        if isinstance(media, Clip) and self.frames == 1 and self.tiles > 1:  # Its middle frame is tiled like any image.
            (media,) = media.frames([0.5], None)
        at = np.array(even_times(self.frames))
        if random is None:
            return self.pixels(media, at.tolist())
        at += (random.random(self.frames) - 0.5) / self.frames
        return self.pixels(media, at.tolist(), random_crop(random))

    def pixels(self, media: Present, at: Sequence[float], crop: Box = WHOLE) -> Pixels:
        """Return the pixels of an image, or of a clip's frames at the fractions `at` of its duration."""
        if self.feature_width:
            raise BadSample("this model takes stored features, not pixels")
        is_tiled = self.tiles > 1 and not isinstance(media, Clip)
        images = pictures(media, at, None if self.resize_to or is_tiled else self.size)
        if is_tiled:
            return self._tiled(images[0], crop)
        frames = [self._crop_and_resize(image, crop) for image in images]
        pixels = Pixels((torch.cat(frames) if len(frames) > 1 else frames[0])[None])
        if not self.chat:
            return pixels
        if isinstance(media, Clip) and len(frames) > 1:
            seconds = [fraction * media.duration for fraction in at]
            template = self.chat.clip(self.visual_tokens[1], seconds, media.duration)
        else:
            template = self.chat.image(self.visual_tokens[0])
        return pixels._replace(template=torch.tensor([template]))

    def frames_of(self, features: Features, at: Sequence[float] | np.ndarray) -> VisualFeatures:
        """Return a clip whose frames are the rows of stored features at the fractions `at`."""
        values = self._checked(features)
        row_numbers = (np.asarray(at) * len(values)).astype(int)
        times = torch.tensor([even_times(len(at))])
        return VisualFeatures(torch.from_numpy(values[row_numbers])[None], whole_boxes(1, len(at)), times)

    def blank(self) -> Inputs:
        """Return zeros, which stand in for the image of a text-only sample or of a batch with no readable sample."""
        if self.feature_width:
            return self._stored(Features(np.zeros((1, self.feature_width), np.float32), None))
        if self.chat or self.tiles > 1:
            return self.pixels(Image.new("RGB", (self.size, self.size)), [0.5])
        return Pixels(torch.zeros(1, self.frames, self.size, self.size, 3, dtype=torch.uint8))

    def window(self, width: int, height: int) -> Box:
        """Return the box that the model sees of an image of this size, from 0 to 1."""
        if not self.resize_to:
            return WHOLE
        crop_side = min(width, height) * self.size / self.resize_to
        half_width, half_height = crop_side / width / 2, crop_side / height / 2
        return 0.5 - half_width, 0.5 - half_height, 0.5 + half_width, 0.5 + half_height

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
        """Return stored features as tensors. A video model takes rows that have no boxes as frames."""
        if features.boxes is None and self.frames > 1:
            count = max(self.frames, min(len(features.values), MAX_STORED_FRAMES))
            return self.frames_of(features, even_times(count))
        values = torch.tensor(self._checked(features))[None]
        boxes = whole_boxes(*values.shape[:2]) if features.boxes is None else torch.tensor(features.boxes)[None]
        return VisualFeatures(values, boxes)

    def _checked(self, features: Features) -> np.ndarray:
        """Return the features' values, or raise `BadSample` if the model takes another width."""
        if (width := features.values.shape[1]) != self.feature_width:
            takes = f"features of width {self.feature_width}" if self.feature_width else "pixels"
            raise BadSample(f"these features have width {width}, but the model takes {takes}")
        return features.values

    def _tiled(self, image: Image.Image, crop: Box) -> Pixels:
        """Return the tiles of the part `crop` of an image by rows, and then the whole of that part."""
        size, pixels = self.size, _cropped(image, crop)
        rows, columns = tile_grid(pixels.shape[1], pixels.shape[0], self.tiles)
        values = self._resized(pixels, size, size)
        if rows:
            grid = self._resized(pixels, rows * size, columns * size).reshape(rows, size, columns, size, 3)
            values = torch.cat([grid.transpose(1, 2).flatten(0, 1), values])
        template = torch.tensor([self.chat.image(self.visual_tokens[0], rows, columns)]) if self.chat else None
        return Pixels(values[None], tile_boxes=torch.tensor([tile_boxes(rows, columns)]), template=template)

    def _resized(self, pixels: Tensor, height: int, width: int) -> Tensor:
        """Return [1, height, width, 3]. On channels-last uint8, torch's bicubic resize is fast and equals Pillow's."""
        batch = pixels.contiguous()[None]
        if batch.shape[1:3] == (height, width):
            return batch
        if self.lanczos:
            resized_image = Image.fromarray(batch[0].numpy()).resize((width, height), Image.Resampling.LANCZOS)
            return torch.from_numpy(np.array(resized_image))[None]
        resized = interpolate(batch.permute(0, 3, 1, 2), (height, width), mode="bicubic", antialias=True)
        return resized.permute(0, 2, 3, 1)

    def _crop_and_resize(self, image: Image.Image, crop: Box) -> Tensor:
        """Return the part `crop` of an image as uint8 [1, size, size, 3]."""
        pixels = _cropped(image, crop)
        if not self.resize_to:
            return self._resized(pixels, self.size, self.size)
        shorter = min(pixels.shape[:2])
        refuse_a_strip(*pixels.shape[:2])
        height, width = (self.resize_to * side // shorter for side in pixels.shape[:2])
        top, left = (height - self.size) // 2, (width - self.size) // 2
        return self._resized(pixels, height, width)[:, top : top + self.size, left : left + self.size]


@cache
def _report_missing_boxes() -> None:
    log.warning("this model relates regions' boxes but runs without any; to train it with them, %s", WHERE_BOXES_GO)


def random_crop(random: np.random.Generator) -> Box:
    """Return a random box that keeps at least `SMALLEST_CROP` of each side."""
    narrower, lower, across, down = random.random(4).tolist()
    spare_width, spare_height = narrower * (1 - SMALLEST_CROP), lower * (1 - SMALLEST_CROP)
    left, top = across * spare_width, down * spare_height
    return left, top, left + 1 - spare_width, top + 1 - spare_height


def _cropped(image: Image.Image, crop: Box) -> Tensor:
    """Return the part `crop` of an image as uint8 [height, width, 3]."""
    left, right = round(crop[0] * image.width), round(crop[2] * image.width)
    top, bottom = round(crop[1] * image.height), round(crop[3] * image.height)
    return torch.from_numpy(np.array(image))[top:bottom, left:right]
