"""A joint embedding of images and texts, for retrieval."""

from torch import Tensor, nn
from torch.nn.functional import normalize

from vlp.data.media.tensors import VisualFeatures
from vlp.models.config import ModelSpec
from vlp.models.linear import Linear
from vlp.models.projector import mean_of

WIDTH = 256


class Embedder(nn.Module):
    """An image is its class tokens plus the mean of its other parts, so the stack need not read it."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        features = spec.visual_width
        self.whole = Linear(features, WIDTH, bias=False)
        self.parts = nn.Sequential(Linear(features, WIDTH), nn.GELU())
        self.from_parts = Linear(WIDTH, WIDTH)
        self.words = Linear(spec.stack.width, WIDTH)

    def images(self, visual: VisualFeatures) -> Tensor:
        features, whole = visual.features.to(self.words.weight.dtype), visual.whole
        parts = mean_of(self.parts(features), ~whole & visual.shown)
        return normalize((self.whole(mean_of(features, whole)) + self.from_parts(parts)).float())

    def texts(self, means: Tensor) -> Tensor:
        return normalize(self.words(means).float())
