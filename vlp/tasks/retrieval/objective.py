"""Telling each caption's image from the others."""

from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.functional import pad

from vlp.data.batch import Batch
from vlp.data.records import Borrowed
from vlp.data.text.sequences import IGNORE_INDEX
from vlp.data.media.tensors import VisualFeatures
from vlp.models.unified import UnifiedModel
from vlp.objectives.language_modelling import LanguageModelling

TEMPERATURE = 0.07


class WithContrastive(LanguageModelling):
    """Word prediction, plus CLIP's loss in both directions over one micro-batch of every rank (Radford et al. 2021).

    The temperature is fixed, and an image's other captions are no negatives. A sentence counts once for each of its
    targets, so that both losses are divided by the same count.
    """

    network: UnifiedModel

    def __init__(self, network: UnifiedModel, weight: float, micro_batch_size: int, label_smoothing: float = 0.0) -> None:
        super().__init__(network, label_smoothing)
        self._weight, self._slots = weight, micro_batch_size

    def counts(self, batch: Batch) -> dict[str, int]:
        return dict.fromkeys(("loss", "contrastive"), batch.targets)

    def sums(self, visual: VisualFeatures, batch: Batch) -> dict[str, Tensor]:
        text, device = batch.text, batch.text.tokens.device
        is_pair = [bool(texts) and not isinstance(texts[0], Borrowed) for texts in batch.texts]
        paired = torch.tensor(is_pair).to(device, non_blocking=True)
        image_of = text.image_of_tokens[text.target_indices]
        counted = (text.targets != IGNORE_INDEX) & paired[image_of]
        sentence = text.sequence_of_targets
        begins = pad(sentence[1:] != sentence[:-1], (1, 0), value=True)

        images = self.network.embed_images(visual) * paired[:, None]  # so a slot with no image is all zeros
        images, first = self._of_all_ranks(images)
        texts = self.network.embed_texts(text)
        with torch.autocast(device.type, enabled=False):
            losses = _losses(texts, images, first + image_of, counted & begins)
        contrastive = (losses * counted).sum()
        return {"loss": super().sums(visual, batch)["loss"] + self._weight * contrastive, "contrastive": contrastive}

    def _of_all_ranks(self, images: Tensor) -> tuple[Tensor, int]:
        """Also gives where this rank's begin."""
        if not distributed.is_initialized():
            return images, 0
        first = self._slots * distributed.get_rank()
        after = self._slots * distributed.get_world_size() - first - len(images)
        return _summed(pad(images, (0, 0, first, after))), first


def _losses(texts: Tensor, images: Tensor, own: Tensor, is_negative: Tensor) -> Tensor:
    """For each of `texts`, whose image is `own`, the mean of the two directions."""
    odds = (texts @ images.T / TEMPERATURE).exp() * images.any(dim=1)  # cosines are too small to overflow
    right = odds.gather(1, own[:, None])[:, 0] + 1e-12
    other_images = odds.scatter(1, own[:, None], 0.0)
    other_texts = _summed((other_images * is_negative[:, None]).sum(dim=0))[own]
    return (torch.log1p(other_images.sum(dim=1) / right) + torch.log1p(other_texts / right)) / 2


def _summed(values: Tensor) -> Tensor:
    return _SumOverRanks.apply(values) if distributed.is_initialized() else values


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        distributed.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, gradient)
