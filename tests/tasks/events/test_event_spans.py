"""The spans of events, in one window and across overlapping windows."""

from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from vlp.data.media.processor import ImageProcessor
from vlp.data.shapes.samples import Shapes
from vlp.data.shapes.stories import told_clip
from vlp.tasks.events.samples import random_window
from vlp.tasks.events.spans import Span, merge_spans, window_starts


def test_a_windows_spans_are_where_its_events_are_seen():
    for seed, sample in enumerate(Shapes("train", 10, told_clip)):
        _, media, (window,) = random_window(
            sample, np.random.default_rng(seed), ImageProcessor(32, 24), 1.0, augment=False
        )
        has_a_thing = (media.read().values[0].flatten(1).amax(dim=1) > 100).tolist()
        assert has_a_thing[: window.length] == [
            any(a <= frame < b for a, b in window.spans) for frame in range(window.length)
        ]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(4, 16))
@settings(derandomize=True, deadline=None)
def test_perfect_windows_merge_into_the_whole_video(lengths, size):
    truth = list(pairwise([0, *np.cumsum(lengths).tolist()]))
    starts, spans = window_starts(truth[-1][1], size), []
    for before, first in zip([0, *starts], starts, strict=False):
        seen = [Span(max(a, first), min(b, first + size), 1) for a, b in truth if a < first + size and b > first]
        spans = merge_spans(spans, seen, first, before + size) if first else seen
    assert [span[:2] for span in spans] == truth


def test_windows_that_disagree_by_a_frame_give_each_event_once():
    for old, new in ((23, 25), (25, 23)):
        spans = merge_spans([Span(10, old, 1), Span(old, 32, 1)], [Span(16, new, 1), Span(new, 40, 1)], 16, 32)
        assert [(len(spans), spans[0].first, spans[1].last)] == [(2, 10, 40)]
