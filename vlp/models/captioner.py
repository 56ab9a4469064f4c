"""What search and the objectives need of a model."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from vlp.data.batch import PackedText
from vlp.data.media.tensors import Inputs, VisualFeatures


class State(Protocol):
    """What a model remembers of the images and of the words that each beam has read."""

    def reorder(self, parents: Tensor) -> None:
        """Each of the [images, beams] goes on from that beam of the same image."""

    def keep(self, images: Tensor) -> None:
        """Forget all images but these."""


class Policy(NamedTuple):
    """The distribution that captions are sampled from: the logits over a temperature, without some tokens."""

    temperature: float
    forbidden: list[int]


class Captioner(nn.Module, ABC):
    @abstractmethod
    def see(self, inputs: Inputs) -> VisualFeatures: ...

    @abstractmethod
    def forward(self, visual: VisualFeatures, text: PackedText, smoothing: float = 0.0, policy: Policy | None = None) -> Tensor:
        """Return the fp32 cross-entropy of each of `text.targets`, under `policy` if there is one."""

    def loss(self, visual: VisualFeatures, text: PackedText, smoothing: float = 0.0) -> Tensor:
        """The sum that learning these sentences minimises. A model may add penalties of its own."""
        return (self(visual, text, smoothing) * text.weights).sum()

    @abstractmethod
    def start(self, visual: VisualFeatures, beams: int) -> State:
        """Get ready to read `beams` sentences an image, a word at a time."""

    @abstractmethod
    def step(self, state: State, tokens: Tensor) -> Tensor:
        """Read [images, beams] words, and give the logits of the next: [images, beams, vocabulary]."""
