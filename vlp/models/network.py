"""What the unified model and the baselines share: a vision encoder, an LM head, and the heads of tasks."""

import logging
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from vlp.data.batch import PackedText
from vlp.data.media.tensors import Inputs, Pixels, VisualFeatures
from vlp.models.captioner import Captioner, DecodingState, Policy, Prompts
from vlp.models.heads import Head
from vlp.models.lm_head import LMHead
from vlp.models.spec import ModelSpec, Weights
from vlp.models.vision_encoder import VisionEncoder

log = logging.getLogger(__name__)


class Network(nn.Module, ABC):
    """A `Captioner` that can be built from its spec, trained and stored."""

    projector: Any  # It has a buffer `centre`, which it subtracts from all features.
    lm_head: LMHead
    needs_boxes = False  # A model whose attention rests on where its regions lie refuses features without boxes.

    def __init__(self, spec: ModelSpec, backbone: nn.Module | None) -> None:
        super().__init__()
        self.spec = spec
        self.vision_encoder = None
        if backbone and spec.vision_encoder:
            self.vision_encoder = VisionEncoder(backbone, spec.vision_encoder, spec.architecture)
        self.heads = nn.ModuleDict()

    def see(self, inputs: Inputs) -> VisualFeatures:
        """Run the vision encoder on pixels. Stored or cached features pass through as they are."""
        if isinstance(inputs, Pixels):
            assert self.vision_encoder is not None
            return self.vision_encoder(inputs)
        return inputs

    @property
    def vocabulary_size(self) -> int:
        return self.spec.language_model.vocabulary_size

    @abstractmethod
    def forward(
        self, visual: VisualFeatures, text: PackedText, smoothing: float = 0.0, policy: Policy | None = None
    ) -> Tensor:
        """Return the fp32 cross-entropy of each of `text.targets`, under `policy` if there is one. Padding gets 0."""

    def loss(self, visual: VisualFeatures, text: PackedText, smoothing: float = 0.0) -> Tensor:
        return (self(visual, text, smoothing) * text.weights).sum()

    @abstractmethod
    def prefill(self, visual: VisualFeatures, prompts: Prompts, beams: int = 1) -> tuple[DecodingState, Tensor]: ...

    @abstractmethod
    def decode_step(self, state: Any, tokens: Tensor) -> Tensor: ...

    @abstractmethod
    def pooled(self, visual: VisualFeatures) -> Tensor:
        """Return one vector for each image, after the projector: [images, width]."""

    @abstractmethod
    def flops(self, images: int, visual_tokens: int, text_tokens: int, sequences: int) -> float:
        """Count a forward pass from the vision encoder's output to the LM head's input.

        `visual_tokens` is the number for each image, and the others are of the whole batch.
        """

    @abstractmethod
    def start_from(self, pretrained: Weights) -> None:
        """Start from a pretrained language model's weights, which have the unified model's names."""

    @abstractmethod
    def tie_weights(self) -> None:
        """Let the LM head share the token embedding's matrix, if the spec says that it does."""

    def captioner(self) -> Captioner:
        """Return this network with the tokens that its heads add to the vocabulary. Usually that is itself."""
        captioner: Captioner = self
        for head in self.task_heads():
            captioner = head.extend(captioner)
        return captioner

    def task_heads(self) -> list[Head]:
        return [head for head in self.heads.values() if isinstance(head, Head)]

    def set_heads(self, *heads: Head) -> None:
        """Hold these heads and no other, since a head that is not trained would fall behind the rest of the network.

        A head that continues an old one takes over its weights. New and dropped weights are named in the log.
        """
        old = {head.name: head for head in self.task_heads()}
        for head in heads:
            if head.name in old and head.continues(old[head.name]):
                head.load_state_dict(old.pop(head.name).state_dict())
            elif head.state_dict():
                log.info("The %s head starts from new weights", head.name)
        for name, dropped in old.items():
            if dropped.state_dict():
                log.info("The starting model's %s head is dropped", name)
        self.heads = nn.ModuleDict({head.name: head for head in heads})

    def set_dropout(self, rate: float) -> None:
        """Set the rate of every dropout layer outside the vision encoder. A network is built with none."""
        for child in self.children():
            for module in child.modules() if child is not self.vision_encoder else ():
                if isinstance(module, nn.Dropout):
                    module.p = rate

    def stored_weights(self) -> Weights:
        """Return the state by name, as it is stored: a tied matrix comes once."""
        weights = self.state_dict()
        if self.spec.language_model.tied_head:
            del weights["lm_head.weight"]
        return weights
