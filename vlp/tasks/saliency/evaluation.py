"""How well saliency finds what a phrase names: the pointing game, and attention correctness (Liu et al. 2017)."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from vlp.data.records import Box, Grounded
from vlp.data.sample import Sample
from vlp.errors import UserError
from vlp.tasks.bundle import ModelBundle
from vlp.tasks.saliency.inference import Method, Scene, peak_of
from vlp.tasks.saliency.probes import SIDE

_PLACES = (np.arange(SIDE) + 0.5) / SIDE
_CENTRE = np.exp(-((_PLACES[:, None] - 0.5) ** 2 + (_PLACES - 0.5) ** 2) / (2 * 0.25**2))


def score_pointing(model: ModelBundle, samples: Iterable[Sample], method: Method | None = None) -> dict[str, float]:
    """× 100, over the phrases that have boxes, each sample's texts being `Grounded`.

    The baseline points at the centre, and its map is a bell a quarter of the picture wide.
    """
    rows = [
        (_inside(*peak_of(heat), boxes), _share(heat, boxes), _inside(0.5, 0.5, boxes), _share(_CENTRE, boxes))
        for sample in samples
        for heat, boxes in _phrase_maps(model, sample, method)
    ]
    if not rows:
        raise UserError("none of these images has a phrase with a box")
    names = ("pointing", "attention_correctness", "centre_pointing", "centre_attention_correctness")
    return dict(zip(names, (100 * np.array(rows).mean(axis=0)).tolist(), strict=True)) | {"phrases": len(rows)}


def _phrase_maps(
    model: ModelBundle, sample: Sample, method: Method | None
) -> Iterator[tuple[np.ndarray, Sequence[Box]]]:
    captions: list[Grounded] = [caption for caption in sample.texts if caption.phrases]
    if captions:
        scene = Scene(model, sample.media, method)
        sentences = [caption.words[: caption.phrases[-1].stop] for caption in captions]
        for caption, losses in zip(captions, scene.losses(scene.probes, sentences), strict=True):
            maps = scene.maps(torch.stack([losses[one.start : one.stop].sum(dim=0) for one in caption.phrases]))
            yield from zip(maps[:, 0].numpy(), (phrase.boxes for phrase in caption.phrases), strict=True)


def _inside(x: np.ndarray | float, y: np.ndarray | float, boxes: Sequence[Box]) -> np.ndarray | np.bool:
    inside = [(left <= x) & (x <= right) & (top <= y) & (y <= bottom) for left, top, right, bottom in boxes]
    return np.array(inside).any(axis=0)


def _share(heat: np.ndarray, boxes: Sequence[Box]) -> float:
    return heat[_inside(_PLACES, _PLACES[:, None], boxes)].sum() / heat.sum()
