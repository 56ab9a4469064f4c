"""The KV cache: the keys and values of the tokens that a model has read, kept during generation."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_STEPS_OF_ROOM = 4


class LayerCache:
    """One block's keys and values, each [images, heads, capacity, head width]."""

    def __init__(self) -> None:
        self.keys = self.values = torch.empty(0)
        self.length = 0

    def append(self, keys: Tensor, values: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
        """Store new keys and values after the old ones, and return the whole buffers, grown to `capacity`.

        The mask hides the unused end. A slice without it would be copied at every step on a CPU.
        """
        start, self.length = self.length, self.length + keys.shape[2]
        if start == 0:
            self.keys, self.values = _grown(keys, capacity), _grown(values, capacity)
        else:
            self.keys, self.values = _grown(self.keys, capacity), _grown(self.values, capacity)
            self.keys[:, :, start : self.length] = keys
            self.values[:, :, start : self.length] = values
        return self.keys, self.values


class KVCache:
    """Holds, for each image, its prefix and every token that any of its beams has read, in one buffer.

    A mask says which of those tokens belong to each beam. So beams share the prefix and their common past, and when the
    search reorders them only the mask moves.
    """

    def __init__(self, depth: int, visible: Tensor) -> None:
        """`visible` is [images, beams, slots], and says which of the slots that a prefill writes each beam sees."""
        self.layers = [LayerCache() for _ in range(depth)]
        self._visible, self._capacity = visible, visible.shape[2]

    @property
    def positions(self) -> Tensor:
        """Return the position of each beam's next token: [images, beams]."""
        return self._visible.sum(dim=2)

    def extend(self) -> Tensor:
        """Give each beam a slot for one more token, and return those tokens' mask: [images, 1, beams, capacity]."""
        images, beams, used = self._visible.shape
        if used + beams > self._capacity:
            self._capacity = used + beams * _STEPS_OF_ROOM
        new_slots = torch.eye(beams, dtype=torch.bool, device=self._visible.device).expand(images, beams, beams)
        self._visible = torch.cat([self._visible, new_slots], dim=2)
        return pad(self._visible, (0, self._capacity - used - beams))[:, None]

    def reorder(self, parents: Tensor) -> None:
        """Let each of the [images, beams] go on from the beam of the same image that `parents` names."""
        self._visible = self._visible.take_along_dim(parents[:, :, None], dim=1)

    def keep(self, images: Tensor) -> None:
        """Forget all images but these."""
        self._visible = self._visible[images]
        for layer in self.layers:
            layer.keys, layer.values = layer.keys[images], layer.values[images]


def _grown(buffer: Tensor, capacity: int) -> Tensor:
    return buffer if buffer.shape[2] == capacity else pad(buffer, (0, 0, 0, capacity - buffer.shape[2]))
