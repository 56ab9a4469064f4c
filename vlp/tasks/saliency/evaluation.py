"""Scoring saliency against the boxes of phrases, by the pointing game and attention correctness (Liu et al. 2017)."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from vlp.data.records import Box, Grounded
from vlp.data.sample import Sample
from vlp.errors import UserError
from vlp.tasks.bundle import ModelBundle
from vlp.tasks.saliency.inference import Method, ProbedMedia, peak_of
from vlp.tasks.saliency.probes import MAP_SIZE

_COORDINATES = (np.arange(MAP_SIZE) + 0.5) / MAP_SIZE  # These are the middles of a map's rows or columns.
_CENTRE_MAP = np.exp(-((_COORDINATES[:, None] - 0.5) ** 2 + (_COORDINATES - 0.5) ** 2) / (2 * 0.25**2))


def score_pointing(model: ModelBundle, samples: Iterable[Sample], method: Method | None = None) -> dict[str, float]:
    """Return both scores, from 0 to 100, over the phrases that have boxes. Each sample's texts are `Grounded`.

    The baseline points at the centre. Its map is a Gaussian whose standard deviation is a quarter of the picture.
    """
    by_phrase = [
        _phrase_scores(heat, boxes) for sample in samples for heat, boxes in _phrase_maps(model, sample, method)
    ]
    if not by_phrase:
        raise UserError("none of these images has a phrase with a box")
    means = {name: 100 * float(np.mean([scores[name] for scores in by_phrase])) for name in by_phrase[0]}
    return means | {"phrases": len(by_phrase)}


def _phrase_maps(
    model: ModelBundle, sample: Sample, method: Method | None
) -> Iterator[tuple[np.ndarray, Sequence[Box]]]:
    """Yield the heat map and the true boxes of each of an image's phrases."""
    captions: list[Grounded] = [caption for caption in sample.texts if caption.phrases]
    if not captions:
        return
    image = ProbedMedia(model, sample.media, method)
    sentences = [caption.words[: caption.phrases[-1].stop] for caption in captions]  # Later words change no loss.
    for caption, losses in zip(captions, image.losses(image.probes, sentences), strict=True):
        phrase_losses = torch.stack([losses[phrase.start : phrase.stop].sum(dim=0) for phrase in caption.phrases])
        maps = image.maps(phrase_losses)[:, 0].numpy()
        yield from zip(maps, (phrase.boxes for phrase in caption.phrases), strict=True)


def _phrase_scores(heat: np.ndarray, boxes: Sequence[Box]) -> dict[str, float]:
    return {
        "pointing": float(_inside(*peak_of(heat), boxes)),
        "attention_correctness": _share_inside(heat, boxes),
        "centre_pointing": float(_inside(0.5, 0.5, boxes)),
        "centre_attention_correctness": _share_inside(_CENTRE_MAP, boxes),
    }


def _inside(x: np.ndarray | float, y: np.ndarray | float, boxes: Sequence[Box]) -> np.ndarray | np.bool:
    """Say whether a point, or each point of a grid, lies in any of the boxes."""
    inside = [(left <= x) & (x <= right) & (top <= y) & (y <= bottom) for left, top, right, bottom in boxes]
    return np.array(inside).any(axis=0)


def _share_inside(heat: np.ndarray, boxes: Sequence[Box]) -> float:
    return float(heat[_inside(_COORDINATES, _COORDINATES[:, None], boxes)].sum() / heat.sum())
