"""Tokens for times and places, which follow the text tokens in the vocabulary, as in Pix2Seq and Vid2Seq."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

# These strings name the axis of each edge, in the order in which the edges are written.
SPAN = "tt"  # A span is its start and its end.
BOX = "xxyy"  # A box is its left, right, top and bottom edges.
TIMED_BOX = "txxyy"  # A box in a clip begins with its moment.


class TaskToken(IntEnum):
    """Tokens that the model reads and never writes. Each says what is to be written next."""

    EVENTS = 0  # The spans of a window's events follow.
    NEXT_SENTENCE = 1  # A paragraph's next sentence follows.
    PHRASES = 2  # A caption's phrases follow, each with its box.
    REGIONS = 3  # Boxes follow, each with its phrase.


@dataclass(frozen=True)
class LocationTokens:
    """The ids of the task tokens, and then those of each edge. Every edge has tokens of its own."""

    first: int  # This is the first id after the text tokens.
    axes: str
    bins: int  # An axis is cut into this many stretches, so an edge has one more value than this.

    @property
    def vocabulary_size(self) -> int:
        """Return the number of text tokens and of these together."""
        return self.edge(len(self.axes)).start

    def task(self, task: TaskToken) -> int:
        return self.first + task

    def edge(self, number: int) -> range:
        """Return an edge's tokens, for the values from 0 to 1."""
        start = self.first + len(TaskToken) + number * (self.bins + 1)
        return range(start, start + self.bins + 1)

    def is_far(self, edge: int) -> bool:
        """Say whether an edge is an end, a right edge or a bottom edge."""
        return edge > 0 and self.axes[edge - 1] == self.axes[edge]

    def encode(self, values: Sequence[float]) -> list[int]:
        """Return the token of each edge's value, from 0 to 1."""
        return [self.edge(number)[round(min(1, max(0, value)) * self.bins)] for number, value in enumerate(values)]
