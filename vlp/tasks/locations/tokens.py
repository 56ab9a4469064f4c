"""Tokens for times and places, which follow the words in a vocabulary (Pix2Seq, Chen et al. 2022; Vid2Seq, 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

SPAN, BOX, TIMED_BOX = "tt", "xxyy", "txxyy"  # start and end; left, right, top and bottom; a moment and then a box


class TaskToken(IntEnum):
    """Tokens that are only ever read. Each says what is to be written next."""

    EVENTS, GO_ON, PHRASES, REGIONS = range(4)


@dataclass(frozen=True)
class LocationTokens:
    """A span or a box is a token for each of its edges, in the order of `axes`. Each edge has tokens of its own."""

    first: int  # the first token that is no word
    axes: str
    bins: int  # along an axis, so an edge has one more values than this

    @property
    def tokens(self) -> range:
        return range(self.first, self.edge(len(self.axes)).start)

    def cue(self, cue: TaskToken) -> int:
        return self.first + cue

    def edge(self, number: int) -> range:
        """Its tokens, from 0 to 1."""
        start = self.first + len(TaskToken) + number * (self.bins + 1)
        return range(start, start + self.bins + 1)

    def is_far(self, edge: int) -> bool:
        """Whether it is an end, a right edge or a bottom one."""
        return edge > 0 and self.axes[edge - 1] == self.axes[edge]

    def encode(self, shares: Sequence[float]) -> list[int]:
        return [self.edge(number)[round(min(1, max(0, share)) * self.bins)] for number, share in enumerate(shares)]
