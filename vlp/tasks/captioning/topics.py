"""Making a clip's features say what it is about."""

from collections.abc import Hashable, Mapping

import numpy as np
import torch
from torch import Tensor

from vlp.data.batch import Batch
from vlp.models.network import Network
from vlp.objectives.objective import Objective
from vlp.objectives.language_modelling import LanguageModelling


class WithTopics(Objective):
    """Word prediction plus the interpretive loss (Dong et al. 2017): the squared error of a clip's predicted topics.

    A clip counts once for each of its targets, so that both losses are divided by the same count.
    """

    network: Network

    def __init__(
        self, network: Network, words: LanguageModelling, topics: Mapping[Hashable, np.ndarray], weight: float
    ) -> None:
        super().__init__(network)
        self._words, self._topics, self._weight = words, topics, weight

    def counts(self, batch: Batch) -> dict[str, int]:
        return self._words.counts(batch) | {"interpretive": batch.targets}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        visual, text = self.network.see(batch.inputs), batch.text
        sums, predicted = self._words.sums(visual, batch), self.network.topics(visual)
        wanted = np.stack([self._topics.get(key, np.zeros(predicted.shape[1], np.float32)) for key in batch.keys])
        errors = (predicted - torch.from_numpy(wanted).to(predicted.device, non_blocking=True)).square().sum(dim=1)
        interpretive = (errors.index_select(0, text.image_of_tokens[text.target_indices]) * text.weights).sum()
        return sums | {"loss": sums["loss"] + self._weight * interpretive, "interpretive": interpretive}
