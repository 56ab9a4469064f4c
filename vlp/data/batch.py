"""A batch: images, and all their sentences packed end to end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from vlp.data.text.sequences import IGNORE_INDEX, TokenSequence
from vlp.data.media.tensors import Inputs


class PackedText(NamedTuple):
    """Linear layers read the packed tokens, so they spend nothing on padding. Attention reads a row for each image."""

    tokens: Tensor  # [packed]
    positions: Tensor  # [packed], from 0 in each sentence
    bidirectional: Tensor  # [packed], 0 or 1
    rows: Tensor  # [images, length]: which packed token stands at each place
    places: Tensor  # [packed]: the other way round, into the flattened rows
    sequence_ids: Tensor  # [images, length]: the number in the batch of the sentence at each place, -1 for padding
    target_indices: Tensor  # [targets]: the packed tokens that predict something
    targets: Tensor  # [targets], padded with NO_TARGET
    weights: Tensor  # [targets]

    @property
    def sequence_of_targets(self) -> Tensor:
        return self.sequence_ids.flatten()[self.places[self.target_indices]]

    @property
    def image_of_tokens(self) -> Tensor:
        return self.places // self.rows.shape[1]

    def in_rows(self, packed: Tensor) -> Tensor:
        """[packed, ...] gives [images, length, ...]."""
        return packed.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def at_targets(self, rows: Tensor) -> Tensor:
        """[images, length, ...] gives [targets, ...]."""
        return rows.flatten(0, 1).index_select(0, self.places[self.target_indices])


class Excerpts(NamedTuple):
    """Sentences about a few frames of a clip. Each has a row, and sees those frames as a clip of their own."""

    frames: Tensor  # [excerpts, frames], by number among all of the batch's
    text: PackedText


def pack(by_image: Sequence[Sequence[TokenSequence]]) -> PackedText:
    sentences = list(chain.from_iterable(by_image))
    lengths = np.array([len(sentence.tokens) for sentence in sentences], dtype=np.int64)
    row_lengths = np.array([sum(len(sentence.tokens) for sentence in row) for row in by_image])
    filled = np.arange(_rounded_up(row_lengths.max(), 8)) < row_lengths[:, None]
    rows, sentence = np.zeros(filled.shape, dtype=np.int64), np.full(filled.shape, -1)
    rows[filled] = np.arange(lengths.sum())
    sentence[filled] = np.repeat(np.arange(len(sentences)), lengths)
    targets = np.array([target for sentence in sentences for target in sentence.targets], dtype=np.int64)
    asked = np.flatnonzero(targets != IGNORE_INDEX)
    weights = np.array([weight for one in sentences for weight in one.weights or [1] * len(one.tokens)], np.float32)
    return PackedText(
        tokens=_padded([token for sentence in sentences for token in sentence.tokens]),
        positions=_padded([position for length in lengths.tolist() for position in range(length)]),
        bidirectional=_padded(np.repeat([sentence.bidirectional for sentence in sentences], lengths)),
        rows=torch.from_numpy(rows),
        places=_padded(np.flatnonzero(filled)),
        sequence_ids=torch.from_numpy(sentence),
        target_indices=_padded(asked),
        targets=_padded(targets[asked], IGNORE_INDEX),
        weights=_padded(weights[asked], dtype=np.float32),
    )


def pack_excerpts(by_clip: Sequence[Sequence[TokenSequence]], frames: int) -> Excerpts | None:
    """Of clips with so many `frames`, the sentences that name some."""
    chosen = [(clip, one) for clip, sentences in enumerate(by_clip) for one in sentences if one.frames]
    numbers = [[clip * frames + frame for frame in one.frames] for clip, one in chosen]
    return Excerpts(torch.tensor(numbers), pack([[one] for _, one in chosen])) if chosen else None


def _rounded_up(size: int, least_step: int) -> int:
    """Few distinct shapes keep kernels and allocators warm. Large sizes grow by a sixteenth at most."""
    step = max(least_step, 1 << max(0, int(size).bit_length() - 5))
    return max(step, -(-int(size) // step) * step)


def _padded(values: Sequence[int] | np.ndarray, filler: int = 0, dtype: type = np.int64) -> Tensor:
    padded: np.ndarray = np.full(_rounded_up(len(values), 16), filler, dtype=dtype)
    padded[: len(values)] = values
    return torch.from_numpy(padded)


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    text: PackedText
    # For each image. An unreadable sample keeps its slot, with no key and no texts.
    keys: list[Any]
    texts: list[tuple[Any, ...]]
    seeds: list[int]
    places: range  # in the pass; empty where the step has nothing left for this rank
    faults: list[str]
    # Counted by the loader, so that the training step need not ask the device.
    pairs: int
    tokens: int
    targets: int
    unknown_tokens: int
    excerpts: Excerpts | None = None
    truncated_tokens: int = 0

    def to(self, device: torch.device) -> "Batch":
        return self._mapped(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> "Batch":
        return self._mapped(Tensor.pin_memory)

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        inputs, text = map_tensors(change, self.inputs), map_tensors(change, self.text)
        return replace(self, inputs=inputs, text=text, excerpts=self.excerpts and map_tensors(change, self.excerpts))


Tensors = TypeVar("Tensors", bound=Inputs | PackedText | Excerpts)


def map_tensors(change: Callable[[Tensor], Tensor], tensors: Tensors) -> Tensors:
    kind: Any = type(tensors)
    return kind._make(change(one) if isinstance(one, Tensor) else one and map_tensors(change, one) for one in tensors)
