"""Causal and masked language modelling."""

from torch import Tensor

from vlp.data.batch import Batch, PackedText
from vlp.data.media.tensors import VisualFeatures
from vlp.models.network import Network
from vlp.objectives.objective import Objective


class LanguageModelling(Objective):
    """Cross-entropy on the batch's targets. Whether those are next tokens or masked ones is part of the data."""

    def __init__(self, network: Network, label_smoothing: float = 0.0) -> None:
        super().__init__(network)
        self.label_smoothing = label_smoothing

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": batch.targets}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.sums(self.network.see(batch.inputs), batch)

    def sums(self, visual: VisualFeatures, batch: Batch) -> dict[str, Tensor]:
        """Return the sums, given the visual features. An objective that adds a loss of its own overrides this."""
        return {"loss": self.text_loss(visual, batch.text)}

    def text_loss(self, visual: VisualFeatures, text: PackedText) -> Tensor:
        return self.network.captioner().loss(visual, text, self.label_smoothing if self.training else 0.0)
