"""The spans of events: decoding those of one window, and joining those of overlapping windows."""

import math
from typing import NamedTuple

from vlp.generation.programs import Program
from vlp.tasks.locations.decoding import likeliest_value, location_probability
from vlp.tasks.locations.tokens import LocationTokens, TaskToken

_SAME_EVENT = 0.4  # Two spans are one event from this IoU, within the stretch that both windows see.


class Span(NamedTuple):
    first: int  # This and `last` are boundaries between frames.
    last: int
    confidence: float


def decode_spans(tokens: LocationTokens, start_token: int, length: int) -> Program[list[Span]]:
    """Decode the events in a window's first `length` frames, ordered by start and then by end."""
    probs = yield [start_token, tokens.task(TaskToken.EVENTS)]
    spans: list[Span] = []
    previous = Span(0, 0, 0)
    while (goes_on := location_probability(tokens, probs)) > 0.5 and len(spans) < tokens.bins:
        earliest_start = previous.first + (previous.last == length)
        if earliest_start >= length:
            break
        start, start_confidence = likeliest_value(tokens, probs, 0, earliest_start, length - 1)
        probs = yield [tokens.edge(0)[start]]
        earliest_end = 1 + (previous.last if start == previous.first else start)
        end, end_confidence = likeliest_value(tokens, probs, 1, earliest_end, length)
        probs = yield [tokens.edge(1)[end]]
        previous = Span(start, end, goes_on * math.sqrt(start_confidence * end_confidence))
        spans.append(previous)
    return spans


def window_starts(frames: int, window: int) -> list[int]:
    """Return each window's first frame. Windows overlap by half or more, and the last ends with the video."""
    return [*range(0, frames - window, window // 2), max(0, frames - window)]


def merge_spans(earlier: list[Span], later: list[Span], low: int, high: int) -> list[Span]:
    """Join the spans of two windows that both see the boundaries from `low` to `high`.

    Each window is trusted on its own side of the middle of that stretch.
    """
    middle = (low + high) / 2

    def shared_part(span: Span) -> tuple[int, int]:
        return max(span.first, low), min(span.last, high)

    pairs = [(_iou(shared_part(old), shared_part(new)), old, new) for old in earlier for new in later]
    merged, unmatched_old, unmatched_new = [], set(earlier), set(later)
    for iou, old, new in sorted(pairs, reverse=True):
        if iou >= _SAME_EVENT and old in unmatched_old and new in unmatched_new:
            unmatched_old.remove(old)
            unmatched_new.remove(new)
            first = old.first if old.first < middle else new.first
            last = new.last if new.last > middle else old.last
            merged.append(Span(first, last, (old.confidence + new.confidence) / 2))
    merged += [old for old in unmatched_old if old.first < low or sum(shared_part(old)) / 2 < middle]
    merged += [new for new in unmatched_new if new.last > high or sum(shared_part(new)) / 2 >= middle]
    return list({(span.first, span.last): span for span in sorted(merged)}.values())


def _iou(first: tuple[int, int], second: tuple[int, int]) -> float:
    shared = min(first[1], second[1]) - max(first[0], second[0])
    return shared / (max(first[1], second[1]) - min(first[0], second[0])) if shared > 0 else 0.0
