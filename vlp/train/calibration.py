"""A head start for the new parts of a model, from a glance at the data.

Without it a short run spends its first few hundred steps on two constants, and hardly looks at the picture.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from vlp.data.loader import Loader
from vlp.data.text.sequences import IGNORE_INDEX
from vlp.data.sample import Sample
from vlp.errors import BadSample
from vlp.models.network import Network
from vlp.distributed.world import World

_PICTURES, _TEXTS = 32, 2000
_UNSEEN_COUNT = 0.05


@torch.no_grad()
def calibrate(network: Network, loader: Loader, world: World) -> None:
    """Take out the features' mean, and start a word head that was never trained from how common each word is."""
    if not network.tower or network.spec.config.tower_pretrained:  # a new tower's mean moves as it learns
        network.projector.centre.copy_(world.run_on_main_process(lambda: _mean_feature(network, loader)))
    if not network.head.bias.any():
        network.head.bias.copy_(world.run_on_main_process(lambda: _log_counts(len(network.head.bias), loader)))


def _first_samples(loader: Loader) -> Iterator[Sample]:
    for place in range(min(_TEXTS, len(loader.source))):
        with suppress(BadSample):  # training names and counts these
            yield loader.source.read(0, place)


def _mean_feature(network: Network, loader: Loader) -> Tensor:
    means = []
    for sample in islice(_first_samples(loader), _PICTURES):
        with suppress(BadSample):
            means.append(network.eval().see(loader.image_processor(sample.media)).features[0].float().mean(dim=0))
    return torch.stack(means).mean(dim=0) if means else network.projector.centre


def _log_counts(vocabulary: int, loader: Loader) -> Tensor:
    targets, random = [], np.random.default_rng(0)
    for sample in _first_samples(loader):
        with suppress(BadSample):
            targets += [target for sentence in loader.writer(sample.texts, random) for target in sentence.targets]
    counts = torch.tensor([target for target in targets if IGNORE_INDEX < target < vocabulary], dtype=torch.long).bincount(
        minlength=vocabulary
    )
    return (counts + _UNSEEN_COUNT).log()
