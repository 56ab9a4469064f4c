"""The events of overlapping windows, joined into those of the whole video."""

from vlp.tasks.locations.decoding import Span

_SAME = 0.4  # the least overlap over union, within what both windows see


def window_starts(frames: int, size: int) -> list[int]:
    """Each overlaps the last by half or more, and the last one ends with the video."""
    return [*range(0, frames - size, size // 2), max(0, frames - size)]


def merged(old: list[Span], new: list[Span], low: int, high: int) -> list[Span]:
    """`old` was found before boundary `high`, and `new` after `low`. Each is trusted on its own side of the middle."""
    middle = (low + high) / 2

    def seen(span: Span) -> tuple[int, int]:
        return max(span.first, low), min(span.last, high)

    pairs = [(_overlap(seen(one), seen(other)), one, other) for one in old for other in new]
    joined, old_left, new_left = [], set(old), set(new)
    for overlap, one, other in sorted(pairs, reverse=True):
        if overlap >= _SAME and one in old_left and other in new_left:
            old_left.remove(one)
            new_left.remove(other)
            first = one.first if one.first < middle else other.first
            last = other.last if other.last > middle else one.last
            joined.append(Span(first, last, (one.confidence + other.confidence) / 2))
    joined += [one for one in old_left if one.first < low or sum(seen(one)) / 2 < middle]
    joined += [other for other in new_left if other.last > high or sum(seen(other)) / 2 >= middle]
    return list({span[:2]: span for span in sorted(joined)}.values())


def _overlap(one: tuple[int, int], other: tuple[int, int]) -> float:
    shared = min(one[1], other[1]) - max(one[0], other[0])
    return shared / (max(one[1], other[1]) - min(one[0], other[0])) if shared > 0 else 0.0
