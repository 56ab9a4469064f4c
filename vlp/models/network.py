"""What the unified model and the published baselines share."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vlp.data.media.tensors import Inputs, Pixels, VisualFeatures
from vlp.models.captioner import Captioner
from vlp.models.config import ModelSpec
from vlp.models.lm_head import WordHead
from vlp.models.linear import Linear
from vlp.models.vision_encoder import VisionEncoder


class Network(Captioner):
    """A captioner that can be built from its blueprint: a tower, a head that writes words, and what lies between."""

    projector: Any  # it has a buffer `centre`, which it takes from all features

    def __init__(self, spec: ModelSpec, backbone: nn.Module | None) -> None:
        super().__init__()
        self.spec = spec
        self.head = WordHead(spec)
        self.topic_head = _topic_head(spec)
        self.tower = VisionEncoder(backbone, spec.tower, spec.config) if backbone and spec.tower else None

    @abstractmethod
    def start_from(self, bert: dict[str, Tensor]) -> None:
        """Take what fits of BERT's weights."""

    @abstractmethod
    def pooled(self, visual: VisualFeatures) -> Tensor:
        """[images, width]: the whole of each, as the trained part of the network has it."""

    @abstractmethod
    def flops(self, images: int, parts: int, tokens: int, sentences: int) -> float:
        """Of a forward pass, from the tower's output to the head's input."""

    def see(self, inputs: Inputs) -> VisualFeatures:
        if isinstance(inputs, Pixels):
            assert self.tower is not None
            return self.tower(inputs)
        return inputs

    def limit_words(self, words: Iterable[int] | None) -> None:
        """Write only these tokens from now on, or with None any."""
        self.head.words = None if words is None else torch.tensor(sorted(words))
        self.spec = replace(self.spec, limited_words=0 if self.head.words is None else len(self.head.words))

    def new_topic_head(self, topics: int) -> None:
        self.spec = replace(self.spec, topics=topics)
        self.topic_head = _topic_head(self.spec)

    def topics(self, visual: VisualFeatures) -> Tensor:
        """fp32 [images, topics], from 0 to 1."""
        assert self.topic_head is not None
        return self.topic_head(self.pooled(visual)).float().sigmoid()

    def recompute_activations(self) -> None:
        """Keep only each block's input for the backward pass: a third more arithmetic, and far less memory."""
        if self.tower and not self.tower.frozen:
            self.tower.backbone.set_grad_checkpointing()

    def compile_blocks(self, backend: str = "inductor") -> None:
        """Blocks share their compiled code, so this takes seconds where compiling the whole model takes minutes."""
        for block in getattr(self.tower.backbone, "blocks", ()) if self.tower else ():
            block.compile(backend=backend)


def _topic_head(spec: ModelSpec) -> nn.Module | None:
    width = spec.stack.width
    return nn.Sequential(Linear(width, width), nn.GELU(), Linear(width, spec.topics)) if spec.topics else None
