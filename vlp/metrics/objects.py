"""Whether captions name the right things: CHAIR (Rohrbach et al. 2018), and F1 on chosen words."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from importlib.resources import files

from vlp.data.text.plurals import with_plurals
from vlp.errors import UserError, some
from vlp.metrics.captions import Id
from vlp.metrics.ptb import tokenize

_ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub"
# "Baby elephant" and "passenger jet" name no person, and "train tracks" name no train.
_MISLEADING = re.compile(
    rf"\b(?:baby|adult) (?=(?:{_ANIMALS.replace(' ', '|')})s?\b)|\bpassenger (?=(?:jet|train)s?\b)|\btrain tracks?\b"
)


def chair(
    predictions: Mapping[Id, str], references: Mapping[Id, Sequence[str]], labels: Mapping[Id, Collection[str]]
) -> tuple[dict[str, float], dict[Id, list[str]]]:
    """Return CHAIRs and CHAIRi × 100, and the objects that each caption invents.

    CHAIRs is the share of captions with an invented object, and CHAIRi the share of mentioned objects that are
    invented. An image holds the objects of its `labels` and those that its references name.
    """
    if unlabelled := [id_ for id_ in predictions if id_ not in labels]:
        raise UserError(f"the instances do not cover the images {some(unlabelled)}; give those of the same split")
    named = {id_: coco_objects(caption) for id_, caption in predictions.items()}
    present = {id_: set(labels[id_]).union(*map(coco_objects, references[id_])) for id_ in predictions}
    invented = {id_: [thing for thing in things if thing not in present[id_]] for id_, things in named.items()}
    return {
        "CHAIRs": 100 * sum(map(bool, invented.values())) / len(invented),
        "CHAIRi": 100 * sum(map(len, invented.values())) / max(1, sum(map(len, named.values()))),
    }, invented


def coco_objects(caption: str) -> list[str]:
    """Return COCO's name for each object that a caption mentions."""
    pattern, names = _synonyms()
    text = _MISLEADING.sub("", tokenize(caption))
    words = pattern.findall(text)
    if "toilet" in text:  # A toilet's seat is no chair.
        words = [word for word in words if word not in ("seat", "seats")]
    return [names[word] for word in words]


def word_f1(
    predictions: Mapping[Id, str], references: Mapping[Id, Sequence[str]], words: Collection[str]
) -> dict[str, float]:
    """Return each word's F1 × 100 (Hendricks et al. 2016). It is right where any reference has it or its plural."""
    if not words:
        return {}
    captions = {id_: f" {tokenize(caption)} " for id_, caption in predictions.items()}
    truths = {id_: f" {' . '.join(map(tokenize, references[id_]))} " for id_ in predictions}
    scores = {}
    for word in words:
        forms = [f" {form} " for form in with_plurals(tokenize(word))]
        predicted = {id_ for id_, text in captions.items() if any(form in text for form in forms)}
        expected = {id_ for id_, text in truths.items() if any(form in text for form in forms)}
        scores[f"F1 {word}"] = 200 * len(predicted & expected) / max(1, len(predicted) + len(expected))
    return scores


@cache
def _synonyms() -> tuple[re.Pattern[str], dict[str, str]]:
    """Return a pattern for every word that names one of COCO's objects, and the object that each word names."""
    lines = (files("vlp.metrics") / "coco_synonyms.txt").read_text().splitlines()
    groups = [line.split(", ") for line in lines if not line.startswith("#")]
    names = {form: group[0] for group in groups for noun in group for form in with_plurals(noun)}
    return re.compile(rf"(?<!\S)(?:{'|'.join(sorted(names, key=len, reverse=True))})(?!\S)"), names
