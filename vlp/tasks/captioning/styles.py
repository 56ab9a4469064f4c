"""Learning a style from a few captions among many plain ones."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from vlp.data.entries import Entry
from vlp.data.records import Borrowed, style_of
from vlp.data.sample import Sample
from vlp.data.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_TIMES_AS_OFTEN = 5
_LEAST_SHARE, _MOST_REPEATS = 0.1, 7


def styled_again(entries: list[Entry]) -> list[Entry]:
    """The styled captions over again, until they are a tenth as many as all the captions."""
    styled = [
        entry._replace(sample=entry.sample._replace(texts=texts))
        for entry in entries
        if (texts := tuple(filter(style_of, entry.sample.texts)))
    ]
    every, own = (sum(len(entry.sample.texts) for entry in some) for some in (entries, styled))
    return styled * min(_MOST_REPEATS, int(_LEAST_SHARE * every / max(1, own)) - 1)


def with_plain_captions(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Where most images have only styled captions, return those images with each caption in plain form too.

    A style is asked for by a prompt. Without plain captions, a model that is given no prompt would be untrained.
    """
    captioned = [sample for sample in samples if not all(isinstance(text, Borrowed) for text in sample.texts)]
    with_plain = {sample.key for sample in captioned if not all(map(style_of, sample.texts))}
    only_styled = {sample.key for sample in captioned} - with_plain
    if len(only_styled) <= len(with_plain):
        return samples
    log.info("%s images have only styled captions, so those are also learned with no style", f"{len(only_styled):,}")

    def with_plain_copies(sample: Sample) -> Sample:
        return sample._replace(texts=(*sample.texts, *(str(text) for text in sample.texts if style_of(text))))

    return [with_plain_copies(sample) if sample.key in only_styled else sample for sample in samples]


def style_tokens(captions: Iterable[str], tokenizer: Tokenizer) -> set[tuple[str, int]]:
    """Each style with each token that is far commoner in it than in all other captions.

    SentiCap (Mathews et al. 2016) weights the words that people marked. This needs no marks.
    """
    counts: dict[str | None, Counter[int]] = defaultdict(Counter)
    for caption in captions:
        counts[style_of(caption)].update(tokenizer.caption(caption))
    every = sum(counts.values(), Counter())
    return {
        (style, token)
        for style, own in counts.items()
        if style and (others := every - own) and (ratio := others.total() / max(1, own.total()))
        for token, count in own.items()
        if count > 1 and count * ratio > _TIMES_AS_OFTEN * others[token]
    }
