"""A head start for the new parts of a model, from a glance at the data.

Without it, a short run would spend its first few hundred steps on learning two constants, and ignore the image.
"""

from contextlib import suppress
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from vlp.data.loader import Loader
from vlp.data.sample import first_samples
from vlp.data.text.sequences import IGNORE_INDEX
from vlp.distributed.world import World
from vlp.errors import BadSample
from vlp.models.config import ModelConfig
from vlp.models.network import Network

SAMPLES_READ = 2000
_PICTURES_READ = 32
_UNSEEN_COUNT = 0.05  # A token that these samples lack counts as if it had come this often.


@torch.no_grad()
def calibrate(network: Network, config: ModelConfig, loader: Loader, world: World) -> None:
    """Subtract the mean of the visual features, and start an untrained LM head from how common each token is."""
    if not network.vision_encoder or config.tower_pretrained:  # A new vision encoder's mean moves as it learns.
        network.projector.centre.copy_(world.run_on_main_process(lambda: _mean_feature(network, loader)))
    if network.spec.language_model.head_bias and not network.lm_head.bias.any():
        network.lm_head.bias.copy_(world.run_on_main_process(lambda: _log_counts(network.vocabulary_size, loader)))


def _mean_feature(network: Network, loader: Loader) -> Tensor:
    means = []
    for sample in islice(first_samples(loader.source, SAMPLES_READ), _PICTURES_READ):
        with suppress(BadSample):
            visual = network.eval().see(loader.image_processor(sample.media))
            means.append(visual.features[0].float().mean(dim=0))
    if not means:
        return network.projector.centre
    # The patches of a pixel shuffle share one mean, so that an export can fold it into the vision encoder's last norm.
    patches = network.spec.architecture.shuffled_side**2 if network.vision_encoder else 1
    return torch.stack(means).view(len(means) * patches, -1).mean(dim=0).repeat(patches)


def _log_counts(vocabulary_size: int, loader: Loader) -> Tensor:
    targets, random = [], np.random.default_rng(0)
    for sample in first_samples(loader.source, SAMPLES_READ):
        with suppress(BadSample):
            for sequence in loader.text_processor(sample.texts, random):
                targets += [target for target in sequence.targets if IGNORE_INDEX < target < vocabulary_size]
    counts = torch.tensor(targets, dtype=torch.long).bincount(minlength=vocabulary_size)
    return (counts + _UNSEEN_COUNT).log()
