"""The joint embedding of images and texts."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from vlp.data.batch import PackedText
from vlp.data.media.tensors import VisualFeatures
from vlp.models.heads import Head
from vlp.models.projector import dtype_of, masked_mean
from vlp.models.spec import ModelSpec
from vlp.models.unified import UnifiedModel, sequence_means

EMBEDDING_WIDTH = 256


class RetrievalHead(Head):
    """Projects images and texts into one space. A text is embedded from its first `max_tokens`."""

    name = "retrieval"
    if_missing = "this model has no joint embedding to search with; train it with --contrastive 1"

    def __init__(self, spec: ModelSpec, max_tokens: int) -> None:
        super().__init__(max_tokens=max_tokens)
        self.max_tokens = max_tokens
        self.image = ImageEmbedding(spec.feature_width)
        self.text = nn.Linear(spec.language_model.width, EMBEDDING_WIDTH)

    def continues(self, old: Head) -> bool:
        return True


class ImageEmbedding(nn.Module):
    """Embeds an image from its class tokens and the mean of its patches, so the language model need not read it."""

    def __init__(self, feature_width: int) -> None:
        super().__init__()
        self.whole = nn.Linear(feature_width, EMBEDDING_WIDTH, bias=False)
        self.patches = nn.Sequential(nn.Linear(feature_width, EMBEDDING_WIDTH), nn.GELU())
        self.from_patches = nn.Linear(EMBEDDING_WIDTH, EMBEDDING_WIDTH)

    def forward(self, visual: VisualFeatures) -> Tensor:
        features, whole = visual.features.to(dtype_of(self)), visual.whole
        patches = masked_mean(self.patches(features), ~whole & visual.shown)
        return self.whole(masked_mean(features, whole)) + self.from_patches(patches)


def image_embeddings(network: UnifiedModel, visual: VisualFeatures) -> Tensor:
    """Return a unit vector for each image: fp32 [images, EMBEDDING_WIDTH]."""
    centred = visual._replace(features=visual.features - network.projector.centre)
    return normalize(RetrievalHead.of(network).image(centred).float())


def text_embeddings(network: UnifiedModel, text: PackedText) -> Tensor:
    """Return a unit vector for the sequence of each target. Sequences are read bidirectionally, and with no image."""
    text = text._replace(bidirectional=torch.ones_like(text.bidirectional))
    hidden = network.hidden_states(network.empty_prefix(len(text.rows), text.rows.device), text)
    return normalize(RetrievalHead.of(network).text(sequence_means(hidden, text)).float())
