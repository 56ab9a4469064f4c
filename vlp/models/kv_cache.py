"""Keys and values that are computed once."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlp.models.masks import after_image

_STEPS_OF_ROOM = 4


class Prefix(NamedTuple):
    """What the stack has made of the images."""

    keys: list[Tensor]  # for each layer, [images, heads, parts, width / heads]
    values: list[Tensor]
    summary: Tensor  # [images, width]
    valid: Tensor | None
    marks: Tensor | None = None  # [images, marks, ...]: the embeddings of time and box tokens

    @property
    def parts(self) -> int:
        return self.keys[0].shape[2]


class Cache:
    """For each image, its prefix and then every word that any of its beams has read, in one buffer.

    A mask says which of those words are a beam's own. So beams share the image and their common past, and when search
    reorders them only that mask moves. The buffer grows by a few steps at a time, and is read whole: a CPU would copy
    a slice of it at every step.
    """

    def __init__(self, prefix: Prefix, beams: int) -> None:
        self.keys, self.values, self.summary = prefix.keys, prefix.values, prefix.summary
        self._parts, self._valid, self.marks = prefix.parts, prefix.valid, prefix.marks
        self._own = prefix.keys[0].new_zeros((len(prefix.keys[0]), beams, 0), dtype=torch.bool)
        self.tokens = self._own.long()  # that each beam has read, for a model that keeps them

    @property
    def positions(self) -> Tensor:
        """[images, beams]: where the next word stands in its sentence."""
        return self._own.sum(dim=2)

    def extend(self) -> tuple[slice, Tensor]:
        """Give each beam one more word. Returns where those words go, and what each may see."""
        images, beams, words = self._own.shape
        slots = slice(self._parts + words, self._parts + words + beams)
        if slots.stop > self.keys[0].shape[2]:
            for buffers in (self.keys, self.values):
                for layer in range(len(buffers)):  # one by one, so that the old ones are freed as it goes
                    buffers[layer] = pad(buffers[layer], (0, 0, 0, beams * _STEPS_OF_ROOM))
        itself = torch.eye(beams, dtype=torch.bool, device=self._own.device).expand(images, beams, beams)
        self._own = torch.cat([self._own, itself], dim=2)
        seen = pad(self._own, (0, self.keys[0].shape[2] - slots.stop))
        return slots, after_image(seen, self._parts, self._valid)

    def reorder(self, parents: Tensor) -> None:
        self._own, self.tokens = (one.take_along_dim(parents[:, :, None], dim=1) for one in (self._own, self.tokens))

    def keep(self, images: Tensor) -> None:
        self.keys = [keys[images] for keys in self.keys]
        self.values = [values[images] for values in self.values]
        self.summary, self._own, self.tokens = self.summary[images], self._own[images], self.tokens[images]
        self._valid, self.marks = (None if part is None else part[images] for part in (self._valid, self.marks))
