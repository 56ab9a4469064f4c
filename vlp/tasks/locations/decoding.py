"""Scripts that write times and boxes. They offer only tokens that make sense, so every result is well formed."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from vlp.tasks.locations.tokens import TIMED_BOX, TaskToken, LocationTokens
from vlp.data.records import Box
from vlp.generation.beam_search import Vocabulary
from vlp.generation.programs import Script

log = logging.getLogger(__name__)

MAX_REGIONS, USUAL_PHRASE_LENGTH = 20, 12
_PLAUSIBLE = 0.1  # the least odds at which a phrase is begun or ended
# A value counts with its neighbours: the odds of an edge are spread over several, and so is what counts as right.
_NEAR = {"t": np.array([0.5, 1, 0.5]), "x": np.hanning(11), "y": np.hanning(11)}


class Span(NamedTuple):
    first: int  # boundaries between frames
    last: int
    confidence: float


class Placed(NamedTuple):
    box: Box
    time: float | None
    confidence: float


class Wanted(NamedTuple):
    """A phrase, by its words in the sentence."""

    start: int
    stop: int
    time: float | None = None  # the moment of a clip at which to find it; by default the model's choice


@dataclass(frozen=True)
class Scripts:
    marks: LocationTokens
    vocabulary: Vocabulary
    positions: int
    max_phrase_length: int = USUAL_PHRASE_LENGTH

    def spans(self, length: int) -> Script[list[Span]]:
        """The events in a window's first `length` frames, by start and then end."""
        odds = yield from _read([self.vocabulary.start, self.marks.cue(TaskToken.EVENTS)])
        spans: list[Span] = []
        last = Span(0, 0, 0)
        while (more := self._mark_odds(odds)) > 0.5 and len(spans) < self.marks.bins:
            earliest = last.first + (last.last == length)
            if earliest >= length:
                break
            start, sure_of_start = self._likeliest(odds, 0, earliest, length - 1)
            odds = yield self.marks.edge(0)[start]
            end, sure_of_end = self._likeliest(odds, 1, 1 + (last.last if start == last.first else start), length)
            odds = yield self.marks.edge(1)[end]
            spans.append(last := Span(start, end, more * math.sqrt(sure_of_start * sure_of_end)))
        return spans

    def phrases(
        self, words: Sequence[list[int]], wanted: Iterable[Wanted] | None
    ) -> Script[list[tuple[Wanted, Placed]]]:
        """The box of each `wanted` phrase of a sentence, or with None of those that the model chooses.

        The phrases and boxes follow the sentence, and they end where the model's positions do.
        """
        sentence = list(chain.from_iterable(words))[: self.positions - 2]
        odds = yield from _read([self.vocabulary.start, *sentence, self.marks.cue(TaskToken.PHRASES)])
        found: list[tuple[Wanted, Placed]] = []
        given = iter(wanted or ())
        room = self.positions - 2 - len(sentence) - len(self.marks.axes)  # for the next phrase's tokens
        while True:
            if wanted is None:
                phrase, odds = yield from self._choose_phrase(odds, words, found[-1][0].stop if found else 0, room)
            elif phrase := next(given, None):
                odds = yield from _read(
                    list(chain.from_iterable(words[phrase.start : phrase.stop]))[: max(0, room)], odds
                )
            if not phrase:
                break
            if (length := sum(map(len, words[phrase.start : phrase.stop]))) > room:
                log.warning("a sentence fills the model's %d positions, so its last phrases get no box", self.positions)
                break
            room -= length + len(self.marks.axes)
            placed, odds = yield from self._box(odds, phrase.time)
            found.append((phrase, placed))
        return found

    def regions(self) -> Script[list[tuple[list[int], Placed]]]:
        odds = yield from _read([self.vocabulary.start, self.marks.cue(TaskToken.REGIONS)])
        found: list[tuple[list[int], Placed]] = []
        most = min(MAX_REGIONS, (self.positions - 2) // (len(self.marks.axes) + self.max_phrase_length))
        while not found or (self._mark_odds(odds) > odds[self.vocabulary.end] and len(found) < most):
            placed, odds = yield from self._box(odds, None)
            tokens, _, odds = yield from self._name(odds)
            found.append((tokens, placed))
        return found

    def name(self, box: Sequence[int]) -> Script[tuple[list[int], float]]:
        """A phrase for the box with these tokens, and the geometric mean of its tokens' probabilities."""
        odds = yield from _read([self.vocabulary.start, self.marks.cue(TaskToken.REGIONS), *box])
        tokens, confidence, _ = yield from self._name(odds)
        return tokens, confidence

    def _choose_phrase(
        self, odds: np.ndarray, words: Sequence[list[int]], earliest: int, room: int
    ) -> Script[tuple[Wanted | None, np.ndarray]]:
        """Token by token, among the runs of whole words from `earliest` on. Of equal runs it is the first.

        A phrase that outgrows `room` tokens is returned as all the remaining words, which do not fit either.
        """
        sentence = list(chain.from_iterable(words))
        word_at = {token: word for word, token in enumerate(accumulate(map(len, words), initial=0))}
        starts, size = [token for token, word in word_at.items() if word >= earliest], 0
        while True:
            options = list(dict.fromkeys(sentence[start + size] for start in starts if start + size < len(sentence)))
            complete = [start for start in starts if size and start + size in word_at]
            if not size and odds[options].sum() <= odds[self.vocabulary.end]:
                return None, odds
            if complete and (not options or self._mark_odds(odds) >= max(odds[options].sum(), _PLAUSIBLE)):
                return Wanted(word_at[complete[0]], word_at[complete[0] + size]), odds
            if size >= room:
                return Wanted(earliest, len(words)), odds
            # The earliest that is plausible: there is no going back to a phrase that was skipped.
            token = next(one for one in options if odds[one] >= _PLAUSIBLE * odds[options].max())
            starts = [start for start in starts if sentence[start + size : start + size + 1] == [token]]
            size, odds = size + 1, (yield token)

    def _box(self, odds: np.ndarray, time: float | None) -> Script[tuple[Placed, np.ndarray]]:
        values: list[int] = []
        bins, sure = self.marks.bins, []
        for edge, axis in enumerate(self.marks.axes):
            low, high = (values[-1] + 1, bins) if self.marks.is_far(edge) else (0, bins - 1)
            if axis == "t" and time is not None:
                low = high = round(time * bins)
            value, share = self._likeliest(odds, edge, low, high)
            values.append(value)
            sure.append(share)
            odds = yield self.marks.edge(edge)[value]
        left, right, top, bottom = (value / bins for value in values[-4:])
        moment = values[0] / bins if self.marks.axes == TIMED_BOX else None
        return Placed((left, top, right, bottom), moment, math.prod(sure[-4:]) ** 0.25), odds

    def _name(self, odds: np.ndarray) -> Script[tuple[list[int], float, np.ndarray]]:
        tokens: list[int] = []
        sure = 1.0
        while len(tokens) < self.max_phrase_length:
            words, over = odds[: self.marks.first].copy(), self._mark_odds(odds) + odds[self.vocabulary.end]
            words[[self.vocabulary.end, *(one for one in self.vocabulary.unwritable if one < len(words))]] = -1
            if tokens and over > 0.5:
                break
            tokens.append(token := int(words.argmax()))
            sure, odds = sure * float(words[token]), (yield token)
        return tokens, sure ** (1 / len(tokens)), odds

    def _mark_odds(self, odds: np.ndarray) -> float:
        return float(odds[self.marks.first :].sum())

    def _likeliest(self, odds: np.ndarray, edge: int, low: int, high: int) -> tuple[int, float]:
        """An edge's value from `low` to `high`, and the share of its probability that is near there."""
        tokens, near = self.marks.edge(edge), _NEAR[self.marks.axes[edge]]
        own = odds[tokens.start : tokens.stop].astype(float) + 1e-30
        # Mirrored, so that the border, which many boxes and events touch, is not outweighed by the values beside it.
        blurred = np.convolve(np.pad(own / own.sum(), len(near) // 2, mode="reflect"), near, mode="valid")
        value = low + int(blurred[low : high + 1].argmax())
        return value, min(1.0, float(blurred[value]))


def _read(tokens: Iterable[int], odds: np.ndarray | None = None) -> Script[np.ndarray]:
    for token in tokens:
        odds = yield token
    assert odds is not None
    return odds
