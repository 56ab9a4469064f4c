"""A recurrent decoder. A model says what one step does, and that serves for both training and search."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vlp.data.batch import PackedText
from vlp.models.captioner import DecodingState
from vlp.models.classic.base import Classic
from vlp.models.classic.encoders import Seen

Memory = tuple[Tensor, ...]  # each is [images, ...]: computed once, and shared by all of an image's sentences
Carry = tuple[Tensor, ...]  # each is [images, beams, width]: what a sentence takes from one word to the next


class Step(NamedTuple):
    output: Tensor  # [images, beams, width]
    carry: Carry
    notes: Tensor | None = None  # [images, beams, ...]; `penalty` gets them for every packed token


@dataclass
class _State:
    memory: Memory
    carry: Carry

    def reorder(self, parents: Tensor) -> None:
        self.carry = tuple(one.take_along_dim(parents[..., None], dim=1) for one in self.carry)

    def keep(self, images: Tensor) -> None:
        self.memory, self.carry = (tuple(one[images] for one in own) for own in (self.memory, self.carry))


class Recurrent(Classic):
    @abstractmethod
    def begin(self, seen: Seen) -> tuple[Memory, Carry]:
        """The carry is that of a single beam."""

    @abstractmethod
    def advance(self, word: Tensor, memory: Memory, carry: Carry) -> Step: ...

    def initial_state(self, seen: Seen, beams: int) -> DecodingState:
        memory, carry = self.begin(seen)
        return _State(memory, tuple(one.expand(-1, beams, -1) for one in carry))

    def next_hidden_states(self, state: _State, tokens: Tensor) -> Tensor:
        output, state.carry, _ = self.advance(self.embed(tokens), state.memory, state.carry)
        return output

    def hidden_states(self, seen: Seen, text: PackedText) -> tuple[Tensor, Tensor | None]:
        """With the longest sentence first, those that are still going are the first few, so no padding is computed."""
        order, going = _by_step(text)
        images = text.image_of_tokens[order[: going[0]]]
        memory, carry = (tuple(one.index_select(0, images) for one in own) for own in self.begin(seen))
        steps = []
        for words in self.embed(text.tokens[order])[:, None].split(going):
            if len(words) < len(carry[0]):
                memory, carry = (tuple(one[: len(words)] for one in own) for own in (memory, carry))
            steps.append(self.advance(words, memory, carry))
            carry = steps[-1].carry
        packed = torch.zeros_like(text.tokens).index_copy_(0, order, torch.arange(len(order), device=order.device))
        outputs, notes = [step.output for step in steps], [step.notes for step in steps if step.notes is not None]
        return torch.cat(outputs)[:, 0].index_select(0, packed), (
            torch.cat(notes)[:, 0].index_select(0, packed) if notes else None
        )


def _by_step(text: PackedText) -> tuple[Tensor, list[int]]:
    """The packed tokens of every sentence's first step, then of the second and so on; and how many each step has."""
    positions = text.positions[: max(1, int((text.sequence_ids >= 0).sum()))]
    sentence = (positions == 0).cumsum(dim=0) - 1
    rank = sentence.bincount().argsort(descending=True, stable=True).argsort()
    return (positions * len(rank) + rank[sentence]).argsort(), positions.bincount().tolist()
