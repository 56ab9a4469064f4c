"""Predicting words."""

from torch import Tensor

from vlp.data.batch import Batch, PackedText
from vlp.data.media.tensors import VisualFeatures
from vlp.models.captioner import Captioner
from vlp.objectives.objective import Objective


class LanguageModelling(Objective):
    """Cross-entropy on the batch's targets. Whether those are next words or blanks is part of the data."""

    def __init__(self, network: Captioner, label_smoothing: float = 0.0) -> None:
        super().__init__(network)
        self.label_smoothing = label_smoothing

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": batch.targets}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.sums(self.network.see(batch.inputs), batch)

    def sums(self, visual: VisualFeatures, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self._loss(visual, batch.text)}

    def _loss(self, visual: VisualFeatures, text: PackedText) -> Tensor:
        return self.network.loss(visual, text, self.label_smoothing if self.training else 0.0)
