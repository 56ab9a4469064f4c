"""What generation, saliency and the language objectives need of a model."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from vlp.data.batch import PackedText
from vlp.data.media.tensors import VisualFeatures

Prompts = Sequence[Sequence[Sequence[int]]]  # For each image, this holds the tokens of each of its prompts.


class DecodingState(Protocol):
    """What a model remembers of the images, and of the tokens that each beam has read."""

    def reorder(self, parents: Tensor) -> None:
        """Let each of the [images, beams] go on from the beam of the same image that `parents` names."""

    def keep(self, images: Tensor) -> None:
        """Forget all images but these."""


class Policy(NamedTuple):
    """The distribution that captions are sampled from: the logits over a temperature, without some tokens."""

    temperature: float
    forbidden: list[int]


class Captioner(Protocol):
    """A model that predicts text from visual features: the unified model, or a baseline."""

    @property
    def vocabulary_size(self) -> int:
        """Return the number of logits that the model gives for each token."""

    def __call__(self, visual: VisualFeatures, text: PackedText, smoothing: float = 0.0) -> Tensor:
        """Return the fp32 cross-entropy of each of `text.targets`, and 0 for padding."""

    def loss(self, visual: VisualFeatures, text: PackedText, smoothing: float = 0.0) -> Tensor:
        """Return the weighted sum of those cross-entropies, with any penalty that the model adds in training."""

    def prefill(self, visual: VisualFeatures, prompts: Prompts, beams: int = 1) -> tuple[DecodingState, Tensor]:
        """Read the images and their prompts, each of which begins with the start token and gets `beams` beams.

        Return the state, and the logits of the token after each prompt: [images, most prompts, vocabulary]. The logits
        and beams of a prompt that an image lacks mean nothing.
        """

    def decode_step(self, state: Any, tokens: Tensor) -> Tensor:
        """Read one token for each of [images, prompts × beams], and return the logits of the next."""
