"""Programs that decode boxes and their phrases. They offer only tokens that make sense, so every box is well formed."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from vlp.data.records import Box
from vlp.generation import Vocabulary
from vlp.generation.programs import Program
from vlp.tasks.locations.decoding import likeliest_value, location_probability
from vlp.tasks.locations.tokens import TIMED_BOX, LocationTokens, TaskToken

log = logging.getLogger(__name__)

MAX_REGIONS = 20
_PLAUSIBLE = 0.1  # A phrase is begun or ended only at this probability or more.


class PredictedBox(NamedTuple):
    box: Box  # The edges are shares of the picture.
    time: float | None  # In a clip, this is the share of it at which the box is there.
    confidence: float


class PhraseSpan(NamedTuple):
    """A phrase, by the numbers of its words in the sentence."""

    start: int
    stop: int
    time: float | None = None  # This is the moment of a clip at which to look for it. By default the model chooses.


@dataclass(frozen=True)
class BoxPrograms:
    """The programs for one model. Their helpers also return the probabilities of the token after what they wrote."""

    tokens: LocationTokens
    vocabulary: Vocabulary
    max_positions: int
    max_phrase_length: int

    def phrases(
        self, words: Sequence[list[int]], wanted: Iterable[PhraseSpan] | None
    ) -> Program[list[tuple[PhraseSpan, PredictedBox]]]:
        """Find the box of each `wanted` phrase of a sentence, or with None of the phrases that the model chooses.

        The phrases and their boxes follow the sentence, and they end where the model's positions do.
        """
        sentence = list(chain.from_iterable(words))[: self.max_positions - 2]
        probs = yield [self.vocabulary.start, *sentence, self.tokens.task(TaskToken.PHRASES)]
        found: list[tuple[PhraseSpan, PredictedBox]] = []
        given = iter(wanted or ())
        room = self.max_positions - 2 - len(sentence) - len(self.tokens.axes)  # This is for the next phrase's tokens.
        while True:
            if wanted is None:
                earliest = found[-1][0].stop if found else 0
                phrase, probs = yield from self._choose_phrase(probs, words, earliest, room)
            else:
                phrase = next(given, None)
            if not phrase:
                break
            phrase_tokens = list(chain.from_iterable(words[phrase.start : phrase.stop]))
            if len(phrase_tokens) > room:
                log.warning(
                    "a sentence fills the model's %d positions, so its last phrases get no box", self.max_positions
                )
                break
            if wanted is not None:
                probs = yield phrase_tokens
            room -= len(phrase_tokens) + len(self.tokens.axes)
            box, probs = yield from self._choose_box(probs, phrase.time)
            found.append((phrase, box))
        return found

    def regions(self) -> Program[list[tuple[list[int], PredictedBox]]]:
        """List the image's regions: at least one box, each with the tokens of its phrase."""
        probs = yield [self.vocabulary.start, self.tokens.task(TaskToken.REGIONS)]
        found: list[tuple[list[int], PredictedBox]] = []
        most = min(MAX_REGIONS, (self.max_positions - 2) // (len(self.tokens.axes) + self.max_phrase_length))
        while True:
            box, probs = yield from self._choose_box(probs, None)
            phrase, _, probs = yield from self._write_phrase(probs)
            found.append((phrase, box))
            if len(found) >= most or location_probability(self.tokens, probs) <= probs[self.vocabulary.end]:
                return found

    def name(self, box: Sequence[int]) -> Program[tuple[list[int], float]]:
        """Write a phrase for the box with these tokens. Its confidence is the geometric mean of its probabilities."""
        probs = yield [self.vocabulary.start, self.tokens.task(TaskToken.REGIONS), *box]
        phrase, confidence, _ = yield from self._write_phrase(probs)
        return phrase, confidence

    def _choose_phrase(
        self, probs: np.ndarray, words: Sequence[list[int]], earliest: int, room: int
    ) -> Program[tuple[PhraseSpan | None, np.ndarray]]:
        """Choose a run of whole words from word `earliest` on, token by token. Of equal runs it takes the first.

        A phrase that outgrows `room` tokens is returned as all the remaining words, which do not fit either.
        """
        sentence = list(chain.from_iterable(words))
        word_at = {offset: word for word, offset in enumerate(accumulate(map(len, words), initial=0))}
        starts = [offset for offset, word in word_at.items() if word >= earliest]
        length = 0
        while True:
            options = list(
                dict.fromkeys(sentence[start + length] for start in starts if start + length < len(sentence))
            )
            goes_on = probs[options].sum()
            if not length and goes_on <= probs[self.vocabulary.end]:
                return None, probs
            complete = [start for start in starts if length and start + length in word_at]
            if complete and (not options or location_probability(self.tokens, probs) >= max(goes_on, _PLAUSIBLE)):
                return PhraseSpan(word_at[complete[0]], word_at[complete[0] + length]), probs
            if length >= room:
                return PhraseSpan(earliest, len(words)), probs
            # It takes the earliest token that is plausible, since there is no going back to a phrase that was skipped.
            token = next(option for option in options if probs[option] >= _PLAUSIBLE * probs[options].max())
            starts = [start for start in starts if sentence[start + length : start + length + 1] == [token]]
            length += 1
            probs = yield [token]

    def _choose_box(self, probs: np.ndarray, time: float | None) -> Program[tuple[PredictedBox, np.ndarray]]:
        values: list[int] = []
        bins, confidences = self.tokens.bins, []
        for edge, axis in enumerate(self.tokens.axes):
            low, high = (values[-1] + 1, bins) if self.tokens.is_far(edge) else (0, bins - 1)
            if axis == "t" and time is not None:
                low = high = round(time * bins)
            value, confidence = likeliest_value(self.tokens, probs, edge, low, high)
            values.append(value)
            confidences.append(confidence)
            probs = yield [self.tokens.edge(edge)[value]]
        left, right, top, bottom = (value / bins for value in values[-4:])
        moment = values[0] / bins if self.tokens.axes == TIMED_BOX else None
        return PredictedBox((left, top, right, bottom), moment, math.prod(confidences[-4:]) ** 0.25), probs

    def _write_phrase(self, probs: np.ndarray) -> Program[tuple[list[int], float, np.ndarray]]:
        """Write text tokens greedily, until the end token or the next box is likelier than not."""
        phrase: list[int] = []
        probability = 1.0
        never = [self.vocabulary.end, *(token for token in self.vocabulary.unwritable if token < self.tokens.first)]
        while len(phrase) < self.max_phrase_length:
            if phrase and location_probability(self.tokens, probs) + probs[self.vocabulary.end] > 0.5:
                break
            of_text = probs[: self.tokens.first].copy()
            of_text[never] = -1
            phrase.append(int(of_text.argmax()))
            probability *= float(of_text.max())
            probs = yield phrase[-1:]
        return phrase, probability ** (1 / len(phrase)), probs
