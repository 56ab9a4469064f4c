"""Grounding on Flickr8k against two baselines that never look: the whole image, and each phrase's mean training box."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from vlp.data.records import Box
from vlp.metrics.grounding import Named, grounding_accuracy, noun_of
from vlp.tasks.grounding.entries import entity_entries


def phrases_by_split(flickr8k: Path) -> dict[str | None, list[tuple[str, Box]]]:
    found = defaultdict(list)
    for entry in entity_entries(flickr8k / "entities.tar.xz", flickr8k / "images"):
        for caption in entry.sample.texts:
            found[entry.split] += [
                (" ".join(caption.words[phrase.start : phrase.stop]).lower(), phrase.box) for phrase in caption.phrases
            ]
    return found


def baselines(train: list[tuple[str, Box]], scored: list[tuple[str, Box]]) -> dict[str, float]:
    """Score both baselines. A phrase that training lacks gets the mean box of its noun, or else of all phrases."""
    boxes = defaultdict(list)
    for phrase, box in train:
        for key in (phrase, (noun_of(phrase.split()),), None):
            boxes[key].append(box)
    means = {key: np.mean(key_boxes, axis=0) for key, key_boxes in boxes.items()}
    truths = [Named(noun_of(phrase.split()), box) for phrase, box in scored]
    usual = [means.get(phrase, means.get((noun_of(phrase.split()),), means[None])) for phrase, _ in scored]
    guesses = {"whole image": [(0, 0, 1, 1)] * len(truths), "mean training box": usual}
    return {
        name: float(grounding_accuracy(zip(truths, guess, strict=True))["accuracy"]) for name, guess in guesses.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("flickr8k", type=Path, help="the data set's folder, with entities.tar.xz")
    parser.add_argument("run", type=Path, help="of `vlp finetune ground` on it")
    options = parser.parse_args()
    phrases, scores = phrases_by_split(options.flickr8k), json.loads((options.run / "scores.json").read_text())
    print(
        json.dumps(
            {
                split: {"model": split_scores["accuracy"], **baselines(phrases["train"], phrases[split])}
                for split, split_scores in scores.items()
            }
        )
    )
