"""Learning a style from a few captions among many plain ones."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from vlp.data.entries import Entry
from vlp.data.records import CaptionRecord
from vlp.data.sample import Sample
from vlp.data.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_TIMES_AS_OFTEN = 5  # A token belongs to a style if it is this much commoner there than elsewhere.
_LEAST_SHARE, _MOST_REPEATS = 0.1, 7


def repeated_styled_captions(entries: list[Entry]) -> list[Entry]:
    """Return the styled captions over again, as often as makes them a tenth as many as all the captions."""
    styled = [
        entry._replace(sample=entry.sample._replace(texts=captions))
        for entry in entries
        if (captions := tuple(caption for caption in entry.sample.texts if caption.style))
    ]
    all_count = sum(len(entry.sample.texts) for entry in entries)
    styled_count = sum(len(entry.sample.texts) for entry in styled)
    return styled * min(_MOST_REPEATS, int(_LEAST_SHARE * all_count / max(1, styled_count)) - 1)


def with_plain_captions(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Where most images have only styled captions, return those images with each caption in plain form too.

    A style is asked for by a prompt. Without plain captions, a model that is given no prompt would be untrained.
    """
    captioned = [sample for sample in samples if not all(caption.is_unpaired for caption in sample.texts)]
    with_plain = {sample.key for sample in captioned if not all(caption.style for caption in sample.texts)}
    only_styled = {sample.key for sample in captioned} - with_plain
    if len(only_styled) <= len(with_plain):
        return samples
    log.info("%s images have only styled captions, so those are also learned with no style", f"{len(only_styled):,}")

    def with_plain_copies(sample: Sample) -> Sample:
        copies = (CaptionRecord(caption.text) for caption in sample.texts if caption.style)
        return sample._replace(texts=(*sample.texts, *copies))

    return [with_plain_copies(sample) if sample.key in only_styled else sample for sample in samples]


def style_tokens(captions: Iterable[CaptionRecord], tokenizer: Tokenizer) -> set[tuple[str, int]]:
    """Return each style with each token that is far commoner in it than in all other captions.

    SentiCap (Mathews et al. 2016) weights the words that people marked. This needs no such marks.
    """
    by_style: dict[str | None, Counter[int]] = defaultdict(Counter)
    for caption in captions:
        by_style[caption.style].update(tokenizer.caption(caption.text))
    overall = sum(by_style.values(), Counter())
    typical = set()
    for style, inside in by_style.items():
        outside = overall - inside
        if not (style and outside):
            continue
        size_ratio = outside.total() / max(1, inside.total())
        for token, count in inside.items():
            if count > 1 and count * size_ratio > _TIMES_AS_OFTEN * outside[token]:
                typical.add((style, token))
    return typical
