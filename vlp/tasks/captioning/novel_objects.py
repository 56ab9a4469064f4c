"""Learning words that no caption holds, from labelled images and plain text (after Venugopalan et al. 2017).

The paper trains a separate classifier of labels. Here the LM head itself predicts a label, within a sentence that is
taken from the plain text. So the model learns to say the label where a caption has a place for it.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import cycle, islice
from random import Random

from vlp.data.entries import Entry
from vlp.data.records import CaptionRecord
from vlp.data.sample import Sample
from vlp.data.text.cleaning import clean, mentions
from vlp.errors import some

log = logging.getLogger(__name__)

_SENTENCES_EACH = 5


def with_unpaired_sentences(labelled: list[Entry], sentences: Sequence[str], captioned: list[Entry]) -> list[Entry]:
    """Replace each labelled image's texts, which are its labels, with sentences that name some of those and no others.

    Such a sentence is mostly false of its image. So a label is taught only if more images have it than captions name
    it. The other labels only help to choose the sentences.
    """
    if not labelled:
        return []
    images_with = Counter(label.text for entry in labelled for label in entry.sample.texts)
    labels_in = mentions(images_with)
    captions = (caption.text for entry in captioned for caption in entry.sample.texts)
    taught = set(images_with - Counter(label for caption in captions for label in labels_in(caption)))
    sentences_with = defaultdict(list)
    for sentence in sentences:
        named = frozenset(labels_in(clean(sentence)))
        for label in named:
            sentences_with[label].append((named, sentence))
    log.info("Learning these words from their labels: %s", some(sorted(taught), 20) or "none; captions have them")
    if unused := sorted(taught - sentences_with.keys()):
        log.warning("No sentence in --data.text shows how to use these labels, so they stand alone: %s", some(unused))

    @cache
    def fitting_sentences(label: str, image_labels: frozenset[str]) -> list[str]:
        return [sentence for named, sentence in sentences_with[label] if named <= image_labels] or [label]

    entries = []
    for entry in labelled:
        image_labels = frozenset(label.text for label in entry.sample.texts)
        if to_teach := tuple(sorted(image_labels & taught)):
            random = Random(ascii(entry.sample.key))
            subjects = islice(cycle(to_teach), max(len(to_teach), _SENTENCES_EACH))
            chosen = (random.choice(fitting_sentences(label, image_labels)) for label in subjects)
            texts = tuple(CaptionRecord(sentence, labels=to_teach) for sentence in chosen)
            entries.append(entry._replace(sample=entry.sample._replace(texts=texts)))
    return entries


def text_only_entries(sentences: Sequence[str], most: int) -> list[Entry]:
    """Deal the sentences into at most `most` samples with no image.

    An epoch takes only a few sentences of each sample, so a large text does not swamp a run.
    """
    count = min(max(1, most), -(-len(sentences) // _SENTENCES_EACH))
    records = [CaptionRecord(sentence, labels=()) for sentence in sentences]
    return [
        Entry(Sample(f"text-{number}", None, tuple(records[number::count])), "train", None) for number in range(count)
    ]


def novel_words(samples: Iterable[Sample]) -> list[str]:
    """Return the labels that no real caption names."""
    captions = [caption for sample in samples for caption in sample.texts]
    labels = {label for caption in captions for label in caption.labels or ()}
    if not labels:
        return []
    labels_in = mentions(labels)
    return sorted(labels.difference(*(labels_in(caption.text) for caption in captions if not caption.is_unpaired)))
