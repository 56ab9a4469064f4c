"""What the training loop needs of a task."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from vlp.data.batch import Batch
from vlp.models.captioner import Captioner


class Objective(nn.Module, ABC):
    """Gives sums and their counts, never means, so that a step is the same however it is cut up among ranks.

    The sum named `loss` is minimised, and the others are only logged. Every trained parameter belongs to `network`, and
    all ranks must use the same ones in a step, also when their share of the batch is empty.
    """

    def __init__(self, network: Captioner) -> None:
        super().__init__()
        self.network = network

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, int]:
        """What each sum is divided by. It is known before the forward pass, with no help from the device."""

    @abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]: ...
