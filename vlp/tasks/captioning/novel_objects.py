"""Learning words that no caption holds, from labelled images and plain text (after Venugopalan et al. 2017).

The paper trains a separate classifier of labels. Here a label is predicted by the word head itself, within a sentence
borrowed from the text, so the model learns to say it where a caption has a place for it.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import cycle, islice
from random import Random

from vlp.data.entries import Entry
from vlp.data.records import Borrowed
from vlp.data.sample import Sample
from vlp.data.text.cleaning import clean, mentions
from vlp.errors import some

log = logging.getLogger(__name__)

_SENTENCES_EACH = 5


def with_borrowed_sentences(labelled: list[Entry], sentences: Sequence[str], captioned: list[Entry]) -> list[Entry]:
    """Each entry's texts are its labels. It gets sentences that name some of those, and no other label.

    A borrowed sentence is mostly false of its image. So a label that more captions name than images have is left to
    the captions, and only helps to choose sentences.
    """
    images_with = Counter(label for entry in labelled for label in entry.sample.texts)
    named_in, by_label = mentions(images_with), defaultdict(list)
    captions = (text for entry in captioned for text in entry.sample.texts) if labelled else ()
    taught = set(images_with - Counter(label for text in captions for label in named_in(text)))
    for sentence in sentences:
        for label in (named := frozenset(named_in(clean(sentence)))):
            by_label[label].append((named, sentence))
    if labelled:
        log.info("Learning these words from their labels: %s", some(sorted(taught), 20) or "none; captions have them")
    if unused := sorted(taught - by_label.keys()):
        log.warning("No sentence in --data.text shows how to use these labels, so they stand alone: %s", some(unused))

    @cache
    def fitting(label: str, own: frozenset[str]) -> list[str]:
        return [sentence for named, sentence in by_label[label] if named <= own] or [label]

    def borrow(entry: Entry) -> Entry:
        own, random = frozenset(entry.sample.texts), Random(ascii(entry.sample.key))
        new = tuple(sorted(own & taught))
        about = islice(cycle(new), max(len(new), _SENTENCES_EACH))
        texts = tuple(_borrowed(random.choice(fitting(label, own)), new) for label in about)
        return entry._replace(sample=entry.sample._replace(texts=texts))

    return [borrow(entry) for entry in labelled if taught.intersection(entry.sample.texts)]


def without_images(sentences: Sequence[str], most: int) -> list[Entry]:
    """At most `most` samples. Each pass takes a few of a sample's sentences, so a large text does not swamp a run."""
    count = min(max(1, most), -(-len(sentences) // _SENTENCES_EACH))
    samples = (Sample(f"text-{n}", None, tuple(map(Borrowed, sentences[n::count]))) for n in range(count))
    return [Entry(sample, "train", None) for sample in samples]


def novel_words(samples: Iterable[Sample]) -> list[str]:
    """The labels that no caption names."""
    texts = [text for sample in samples for text in sample.texts]
    labels = {label for text in texts if isinstance(text, Borrowed) for label in text.labels}
    named_in = mentions(labels)
    return sorted(labels.difference(*(named_in(text) for text in texts if labels and not isinstance(text, Borrowed))))


def _borrowed(sentence: str, labels: tuple[str, ...]) -> Borrowed:
    borrowed = Borrowed(sentence)
    borrowed.labels = labels
    return borrowed
