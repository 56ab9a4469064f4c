"""Which words make a style."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from vlp.data.samples import style_of
from vlp.data.text import clean
from vlp.data.tokenizer import Tokenizer

_TIMES_AS_OFTEN = 5


def style_tokens(captions: Iterable[str], tokenizer: Tokenizer) -> set[tuple[str, int]]:
    """Each style with each token that is far commoner in it than in all other captions.

    SentiCap (Mathews et al. 2016) weights the words that people marked. This needs no marks.
    """
    counts: dict[str | None, Counter[int]] = defaultdict(Counter)
    for caption in captions:
        counts[style_of(caption)].update(tokenizer.encode(clean(caption)))
    every = sum(counts.values(), Counter())
    return {
        (style, token)
        for style, own in counts.items()
        if style and (others := every - own) and (ratio := others.total() / max(1, own.total()))
        for token, count in own.items()
        if count > 1 and count * ratio > _TIMES_AS_OFTEN * others[token]
    }
