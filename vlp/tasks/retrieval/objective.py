"""The contrastive loss, which tells each caption's image from the others."""

from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.functional import pad

from vlp.data.batch import Batch
from vlp.data.media.tensors import VisualFeatures
from vlp.data.text.sequences import IGNORE_INDEX
from vlp.models.unified import UnifiedModel
from vlp.objectives.language_modelling import LanguageModelling
from vlp.tasks.retrieval.head import image_embeddings, text_embeddings

TEMPERATURE = 0.07


class WithContrastive(LanguageModelling):
    """Language modelling, plus CLIP's loss in both directions over one micro-batch of every rank (Radford et al. 2021).

    The temperature is fixed, and an image's other captions are not negatives. A caption counts once for each of its
    targets, so that both losses are divided by the same count.
    """

    network: UnifiedModel

    def __init__(
        self, network: UnifiedModel, weight: float, micro_batch_size: int, label_smoothing: float = 0.0
    ) -> None:
        super().__init__(network, label_smoothing)
        self._weight, self._micro_batch_size = weight, micro_batch_size

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": batch.targets, "contrastive": batch.targets}

    def sums(self, visual: VisualFeatures, batch: Batch) -> dict[str, Tensor]:
        text, device = batch.text, visual.features.device
        is_pair = [bool(captions) and not captions[0].is_unpaired for captions in batch.texts]
        paired = torch.tensor(is_pair).to(device, non_blocking=True)
        image_of_targets = text.image_of_tokens[text.target_indices]
        counted = (text.targets != IGNORE_INDEX) & paired[image_of_targets]
        sequences = text.sequence_of_targets
        is_first_of_caption = pad(sequences[1:] != sequences[:-1], (1, 0), value=True)

        images = image_embeddings(self.network, visual) * paired[:, None]  # A slot with no pair is all zeros.
        images, first_here = self._of_all_ranks(images)
        texts = text_embeddings(self.network, text)
        with torch.autocast(device.type, enabled=False):
            losses = _symmetric_losses(texts, images, first_here + image_of_targets, counted & is_first_of_caption)
        contrastive = (losses * counted).sum()
        return {"loss": super().sums(visual, batch)["loss"] + self._weight * contrastive, "contrastive": contrastive}

    def _of_all_ranks(self, images: Tensor) -> tuple[Tensor, int]:
        """Return the embeddings of all ranks' images, and the row at which this rank's begin."""
        if not distributed.is_initialized():
            return images, 0
        before = self._micro_batch_size * distributed.get_rank()
        after = self._micro_batch_size * distributed.get_world_size() - before - len(images)
        return _summed_over_ranks(pad(images, (0, 0, before, after))), before


def _symmetric_losses(texts: Tensor, images: Tensor, image_of_texts: Tensor, is_negative: Tensor) -> Tensor:
    """Return, for each of `texts`, the mean of the text-to-image and the image-to-text loss."""
    exponentials = (texts @ images.T / TEMPERATURE).exp() * images.any(dim=1)  # Cosines are too small to overflow.
    positives = exponentials.gather(1, image_of_texts[:, None])[:, 0] + 1e-12
    other_images = exponentials.scatter(1, image_of_texts[:, None], 0.0)
    other_texts = _summed_over_ranks((other_images * is_negative[:, None]).sum(dim=0))[image_of_texts]
    return (torch.log1p(other_images.sum(dim=1) / positives) + torch.log1p(other_texts / positives)) / 2


def _summed_over_ranks(values: Tensor) -> Tensor:
    return _AllReduce.apply(values) if distributed.is_initialized() else values


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _AllReduce.forward(ctx, gradient)
