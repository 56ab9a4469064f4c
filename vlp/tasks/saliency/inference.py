"""Where in a picture, and when in a clip, a model finds the words of a sentence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vlp.data.batch import map_tensors, to_device
from vlp.data.media.sources import Media, by_suffix, pictures, present
from vlp.data.media.tensors import Pixels, VisualFeatures, even_times, whole_boxes
from vlp.data.text.cleaning import clean
from vlp.errors import BadSample, UserError
from vlp.tasks.batching import naming
from vlp.tasks.bundle import ModelBundle
from vlp.tasks.saliency.close_ups import close_ups, has_close_ups
from vlp.tasks.saliency.probes import SIDE, heat, one_by_one, word_losses

Method = Literal["focused", "parts"]
FRAMES = 12
_SHOWN_SIDE = 480
_NEXT_TO_ONE = 0.3  # what a key frame loses by standing beside another
_NEIGHBOURS = 0.5  # how much the words on either side count: "the red circle" is one thing


class Peak(NamedTuple):
    x: float  # from 0 to 1, like the others
    y: float
    time: float


@dataclass(frozen=True)
class Explanation:
    words: list[str]
    maps: np.ndarray  # [words, frames, rows, columns]; each word's sums to 1
    frames: list[Image.Image]  # one for an image, and none for stored features
    losses: np.ndarray  # [words, frames]: the cross-entropy with that frame alone

    @property
    def times(self) -> list[float]:
        """Of the frames, as shares of the clip."""
        return even_times(self.maps.shape[1])

    @property
    def timelines(self) -> np.ndarray:
        """[words, frames]"""
        return self.maps.sum(axis=(2, 3))

    @property
    def peaks(self) -> list[Peak]:
        frames = self.timelines.argmax(axis=1)
        return [Peak(*peak_of(own[frame]), self.times[frame]) for own, frame in zip(self.maps, frames, strict=True)]

    def key_frames(self, count: int = 3) -> list[int]:
        """The frames that best account for the sentence, in order: the best, then each that adds most to those."""
        chosen: list[int] = []
        alone = self.losses.sum(axis=0)
        for _ in range(min(count, len(alone))):
            best = self.losses[:, chosen].min(axis=1, initial=np.inf, keepdims=True)
            cost = np.minimum(best, self.losses).sum(axis=0) + alone / 10  # a frame that is good alone breaks ties
            cost += _NEXT_TO_ONE * np.isin(np.arange(len(cost)), np.add.outer(chosen, [-1, 1]))
            cost[chosen] = np.inf
            chosen.append(int(cost.argmin()))
        return sorted(chosen)


def peak_of(heat_map: np.ndarray) -> tuple[float, float]:
    row, column = divmod(int(heat_map.argmax()), SIDE)
    return (column + 0.5) / SIDE, (row + 0.5) / SIDE


def explain(model: ModelBundle, media: Media, text: str, method: Method | None = None) -> Explanation:
    if not (words := [word for word in clean(text).split() if model.tokenizer.encode(word)]):
        raise UserError("there are no words to explain; give a sentence")
    scene = Scene(model, media, method)
    (by_part,), (by_frame,) = scene.losses(scene.probes, [words]), scene.losses(scene.frames, [words])
    places = torch.arange(len(words))
    context = _NEIGHBOURS ** (places[:, None] - places).abs() * ((places[:, None] - places).abs() <= 1)
    maps = scene.maps(context @ by_part) * (-context @ by_frame).softmax(dim=1)[..., None, None]
    return Explanation(words, maps.numpy(), scene.pictures, by_frame.numpy())


class Scene:
    """An image or a clip, cut up into probes.

    With `parts`, those are what the decoder usually gets. With `focused` and a ViT, each is the class token as it would
    be if it attended to one patch, and the maps are weighted by the attention that it does pay.
    """

    @torch.no_grad()
    def __init__(self, model: ModelBundle, media: Media, method: Method | None = None) -> None:
        if method not in (None, *get_args(Method)):
            raise UserError(f"the method must be {' or '.join(get_args(Method))}, not {method!r}")
        self._model = model
        self._attention: Tensor | None = None
        try:
            shown = present(by_suffix(media))
            self.pictures = pictures(
                shown, even_times(FRAMES), None if model.image_processor.resize_to else _SHOWN_SIDE
            )
            views = list(map(model.image_processor, self.pictures)) or [model.image_processor(shown)]
        except BadSample as fault:
            raise naming(media, fault) from None
        if isinstance(views[0], Pixels):
            self._cut_pixels(Pixels(torch.cat([view[0] for view in views])), focused=method != "parts")
        else:
            stored = model.see(views[0])
            self.frames = stored if stored.times is None else one_by_one(stored)
            self.probes, self._boxes = one_by_one(stored), self.frames.boxes[0].cpu()

    def _cut_pixels(self, pixels: Pixels, focused: bool) -> None:
        encoder = self._model.network.vision_encoder
        assert encoder
        if focused and has_close_ups(encoder):
            frames, parts, attention = close_ups(encoder, to_device(pixels, self._model.device))
            self._attention, boxes = attention.float().cpu(), parts.boxes[0]
            parts = parts._replace(boxes=whole_boxes(*parts.boxes.shape[:2]).to(boxes.device))
        else:
            frames = self._model.see(pixels)
            parts = map_tensors(lambda tensor: tensor[:, encoder.spec.class_tokens :], frames)
            boxes = parts.boxes[0]
        self.frames, self.probes = _in_time(frames), one_by_one(_in_time(parts))
        left, top, right, bottom = self._model.image_processor.window(*self.pictures[0].size)
        self._boxes = boxes.cpu() * torch.tensor([right - left, bottom - top] * 2) + torch.tensor([left, top] * 2)

    def losses(self, probes: VisualFeatures, sentences: Sequence[Sequence[str]]) -> list[Tensor]:
        """For each sentence of words, [words, probes]."""
        model = self._model
        encoded = [list(map(model.tokenizer.encode, words)) for words in sentences]
        if max(sum(map(len, words)) for words in encoded) > (positions := model.max_positions):
            raise UserError(f"a sentence to explain may have at most {positions} tokens")
        return word_losses(model.network.captioner(), model.vocabulary.start, probes, encoded)

    def maps(self, losses: Tensor) -> Tensor:
        """[n, probes] gives [n, frames, rows, columns], where each frame's sums to 1."""
        maps = heat((-losses.unflatten(1, (-1, len(self._boxes)))).softmax(dim=2), self._boxes)
        if self._attention is not None:
            maps *= heat(self._attention, self._boxes)
        return maps / maps.sum(dim=(2, 3), keepdim=True)


def _in_time(frames: VisualFeatures) -> VisualFeatures:
    """A batch of stills as the frames of one clip."""
    count, parts = frames.boxes.shape[:2]
    times = torch.tensor(even_times(count), device=frames.boxes.device)[:, None].expand(count, parts)
    return frames._replace(times=times) if count > 1 else frames
