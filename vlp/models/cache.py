"""Keys and values that are computed once."""

from typing import NamedTuple

import torch
from torch import Tensor

from vlp.models.masks import after_image


class Prefix(NamedTuple):
    """What the stack has made of the images."""

    keys: list[Tensor]  # for each layer, [images, heads, parts, width / heads]
    values: list[Tensor]
    summary: Tensor  # [images, width]
    valid: Tensor | None

    @property
    def parts(self) -> int:
        return self.keys[0].shape[2]


class Cache:
    """For each image, its prefix and then every word that any of its beams has read, in one buffer.

    A mask says which of those words are a beam's own. So beams share the image and their common past, and when search
    reorders them only that mask moves.
    """

    def __init__(self, prefix: Prefix, beams: int, steps: int) -> None:
        self.keys = [_with_room(key, beams * steps) for key in prefix.keys]
        self.values = [_with_room(value, beams * steps) for value in prefix.values]
        self.summary = prefix.summary
        self._parts, self._valid = prefix.parts, prefix.valid
        self._own = prefix.keys[0].new_zeros((len(prefix.keys[0]), beams, 0), dtype=torch.bool)

    @property
    def positions(self) -> Tensor:
        """[images, beams]: where the next word stands in its sentence."""
        return self._own.sum(dim=2)

    def extend(self) -> Tensor:
        """Give each beam one more word, and return what that word may see."""
        images, beams, _ = self._own.shape
        itself = torch.eye(beams, dtype=torch.bool, device=self._own.device).expand(images, beams, beams)
        self._own = torch.cat([self._own, itself], dim=2)
        return after_image(self._own, self._parts, self._valid)

    def reorder(self, parents: Tensor) -> None:
        self._own = self._own.take_along_dim(parents[:, :, None], dim=1)

    def keep(self, images: Tensor) -> None:
        self.keys = [keys[images] for keys in self.keys]
        self.values = [values[images] for values in self.values]
        self.summary, self._own = self.summary[images], self._own[images]
        self._valid = None if self._valid is None else self._valid[images]


def _with_room(prefix: Tensor, room: int) -> Tensor:
    images, heads, parts, width = prefix.shape
    buffer = prefix.new_empty(images, heads, parts + room, width)
    buffer[:, :, :parts] = prefix
    return buffer
