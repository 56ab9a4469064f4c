"""How much an image's several captions differ, and how much a paragraph repeats itself."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from vlp.errors import UserError
from vlp.metrics.bleu import bleu, bleu_counts
from vlp.metrics.ngrams import Comparison
from vlp.metrics.ptb import tokenize


def score_diversity(by_image: Iterable[Sequence[str]]) -> dict[str, float]:
    """Return distinct-1, distinct-2 and self-BLEU, × 100, over the images that have several captions.

    Distinct-n is the share of an image's n-grams that are not repeats, so higher is more diverse. Self-BLEU is BLEU-4
    with the image's other captions as each caption's references, so lower is more diverse.
    """
    sets = [list(map(tokenize, captions)) for captions in by_image if len(captions) > 1]
    if not sets:
        raise UserError("no image has several captions; write some with `vlp caption --count 5 --json`")
    candidates = [[caption] for captions in sets for caption in captions]
    others = [captions[:place] + captions[place + 1 :] for captions in sets for place in range(len(captions))]
    counts = bleu_counts(Comparison(candidates, others))
    scores = {f"distinct-{order}": 100 * fmean(_distinct(captions, order) for captions in sets) for order in (1, 2)}
    return scores | {"self-BLEU": 100 * float(bleu(counts.sum(axis=0))[-1])}


def repetition(paragraphs: Iterable[str]) -> float:
    """Return R@4 × 100 (Xiong et al. 2018): the mean share of a tokenised paragraph's 4-grams that are repeats."""
    return 100 * fmean(1 - _distinct([text], 4) if len(text.split()) >= 4 else 0 for text in paragraphs)


def _distinct(captions: list[str], order: int) -> float:
    """Return the number of distinct n-grams in the captions, as a share of all their n-grams."""
    sentences = [caption.split() for caption in captions]
    ngrams = [tuple(words[start : start + order]) for words in sentences for start in range(len(words) - order + 1)]
    return len(set(ngrams)) / max(1, len(ngrams))
