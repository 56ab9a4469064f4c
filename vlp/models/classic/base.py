"""What all the baselines have: word vectors, an encoder of the visual features, and the unified model's word head."""

from abc import abstractmethod
from typing import Any

from torch import Tensor, nn

from vlp.data.batch import PackedText
from vlp.data.media.tensors import VisualFeatures
from vlp.models.captioner import Policy, State
from vlp.models.classic.encoders import Seen, encoder_for
from vlp.models.classic.layers import normalised
from vlp.models.config import ModelSpec
from vlp.kernels.dropout import Dropout
from vlp.models.network import Network


class Classic(Network):
    """All depart from their papers alike: the tower is the preset's, words are word pieces whose vectors start from
    BERT's, and the last layer is a transform and then those vectors again.
    """

    def __init__(self, spec: ModelSpec, backbone: nn.Module | None) -> None:
        super().__init__(spec, backbone)
        self.width = spec.stack.width
        self.projector = encoder_for(spec, spec.visual_width)
        self.words = nn.Embedding(spec.stack.vocabulary, self.width)
        nn.init.normal_(self.words.weight, std=self.width**-0.5)
        self.dropout = Dropout(spec.config.dropout)
        self.build()

    @abstractmethod
    def build(self) -> None:
        """Make the model's own layers."""

    @abstractmethod
    def read(self, seen: Seen, text: PackedText) -> tuple[Tensor, Any]:
        """The output at each packed token, [packed, width], and whatever `penalty` needs."""

    @abstractmethod
    def read_next(self, state: Any, tokens: Tensor) -> Tensor:
        """[images, beams] gives [images, beams, width]."""

    def penalty(self, notes: Any, losses: Tensor, seen: Seen, text: PackedText) -> Tensor | float:
        """What training adds to the sum of `losses`."""
        return 0.0

    def look(self, visual: VisualFeatures) -> Seen:
        return self.projector(visual)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.dropout(normalised(self.words(tokens)))

    def forward(self, visual: VisualFeatures, text: PackedText, smoothing: float = 0.0, policy: Policy | None = None) -> Tensor:
        return self._losses(self.read(self.look(visual), text)[0], text, smoothing, policy)

    def loss(self, visual: VisualFeatures, text: PackedText, smoothing: float = 0.0) -> Tensor:
        hidden, notes = self.read(seen := self.look(visual), text)
        losses = self._losses(hidden, text, smoothing)
        return (losses * text.weights).sum() + (self.penalty(notes, losses, seen, text) if self.training else 0.0)

    def step(self, state: State, tokens: Tensor) -> Tensor:
        return self.head.logits(self.read_next(state, tokens), self.words.weight)

    def start_from(self, bert: dict[str, Tensor]) -> None:
        if (vectors := bert.get("stack.words.weight")) is not None and vectors.shape == self.words.weight.shape:
            self.words.load_state_dict({"weight": vectors})

    def pooled(self, visual: VisualFeatures) -> Tensor:
        return self.look(visual).pooled

    def flops(self, images: int, parts: int, tokens: int, sentences: int) -> float:
        """Roughly: an encoder's weights meet every part, and the decoder's every token."""
        sizes = {name: sum(one.numel() for one in layer.parameters()) for name, layer in self.named_children()}
        encoder = sizes["projector"] + sizes.get("encoder", 0)
        unread = sum(sizes.get(name, 0) for name in ("tower", "words", "head", "topic_head"))
        return 2 * (images * parts * encoder + tokens * (sum(sizes.values()) - encoder - unread))

    def _losses(self, hidden: Tensor, text: PackedText, smoothing: float, policy: Policy | None = None) -> Tensor:
        asked = self.dropout(hidden.index_select(0, text.target_indices))
        return self.head.losses(asked, self.words.weight, text.targets, smoothing, policy)
