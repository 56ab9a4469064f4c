"""Whether captions name the right things: CHAIR (Rohrbach et al. 2018), and F1 on chosen words."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from importlib.resources import files

from vlp.errors import UserError, some
from vlp.metrics.captions import Id
from vlp.metrics.ptb import tokenize

_IRREGULAR = {"man": "men", "fe": "ves", "lf": "lves", "ef": "eves", "mouse": "mice", "goose": "geese"}
_ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub"
# In these, the first word names no person, and the last no chair or train.
_MISLEADING = re.compile(
    rf"\b(?:baby|adult) (?=(?:{_ANIMALS.replace(' ', '|')})s?\b)|\bpassenger (?=(?:jet|train)s?\b)|\btrain tracks?\b"
)


def chair(
    predictions: Mapping[Id, str], references: Mapping[Id, Sequence[str]], labels: Mapping[Id, Collection[str]]
) -> tuple[dict[str, float], dict[Id, list[str]]]:
    """The share × 100 of captions with an invented object, and of mentions that are one; and each caption's own.

    An image holds the objects of its `labels` and those that its references name.
    """
    if unlabelled := [id_ for id_ in predictions if id_ not in labels]:
        raise UserError(f"the instances do not cover the images {some(unlabelled)}; give those of the same split")
    named = {id_: coco_objects(caption) for id_, caption in predictions.items()}
    there = {id_: set(labels[id_]).union(*map(coco_objects, references[id_])) for id_ in predictions}
    invented = {id_: [thing for thing in things if thing not in there[id_]] for id_, things in named.items()}
    return {
        "CHAIRs": 100 * sum(map(bool, invented.values())) / len(invented),
        "CHAIRi": 100 * sum(map(len, invented.values())) / max(1, sum(map(len, named.values()))),
    }, invented


def coco_objects(caption: str) -> list[str]:
    """COCO's name for each object that a caption mentions."""
    text, (pattern, names) = _MISLEADING.sub("", tokenize(caption)), _synonyms()
    words = pattern.findall(text)
    return [names[word] for word in words if not (word in ("seat", "seats") and "toilet" in text)]


def word_f1(
    predictions: Mapping[Id, str], references: Mapping[Id, Sequence[str]], words: Collection[str]
) -> dict[str, float]:
    """× 100, as in Hendricks et al. 2016: a word is right where any reference has it. Plurals count."""
    if not words:
        return {}
    said = {id_: f" {tokenize(caption)} " for id_, caption in predictions.items()}
    true = {id_: f" {' . '.join(map(tokenize, references[id_]))} " for id_ in predictions}
    scores = {}
    for word in words:
        forms = [f" {form} " for form in _forms(tokenize(word))]
        ours, theirs = ({id_ for id_ in texts if any(form in texts[id_] for form in forms)} for texts in (said, true))
        scores[f"F1 {word}"] = 200 * len(ours & theirs) / max(1, len(ours) + len(theirs))
    return scores


def _forms(noun: str) -> list[str]:
    endings = _IRREGULAR | {"y": "ies"}
    odd = [noun.removesuffix(ending) + plural for ending, plural in endings.items() if noun.endswith(ending)]
    return [noun, noun + ("es" if noun.endswith(("s", "x", "ch", "sh")) else "s"), *odd]


@cache
def _synonyms() -> tuple[re.Pattern[str], dict[str, str]]:
    lines = (files("vlp.metrics") / "coco_synonyms.txt").read_text().splitlines()
    groups = [line.split(", ") for line in lines if not line.startswith("#")]
    names = {form: group[0] for group in groups for noun in group for form in _forms(noun)}
    return re.compile(rf"(?<!\S)(?:{'|'.join(sorted(names, key=len, reverse=True))})(?!\S)"), names
