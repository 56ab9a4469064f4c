"""Choosing among the commonest answers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vlp.data.batch import Batch
from vlp.metrics.vqa import soft_scores
from vlp.models.unified import UnifiedModel
from vlp.objectives.objective import Objective


class AnswerClassification(Objective):
    """Cross-entropy in which each answer weighs what it would score, so the likeliest is the one that pays best."""

    network: UnifiedModel

    def __init__(self, network: UnifiedModel, answers: Sequence[str]) -> None:
        super().__init__(network)
        self._classes = {answer: number for number, answer in enumerate(answers)}

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": batch.pairs}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        log_probs = self.network.answer_logits(self.network.see(batch.inputs), batch.text).log_softmax(dim=1)
        questions = (question for questions in batch.texts for question in questions)
        scored = [
            (row, self._classes[answer], score)
            for row, question in enumerate(questions)
            for answer, score in soft_scores(question.answers, question.blanks).items()
            if answer in self._classes
        ]
        rows, classes, scores = torch.tensor(scored).reshape(-1, 3).to(log_probs.device, non_blocking=True).unbind(1)
        return {"loss": -(log_probs[rows.long(), classes.long()] * scores).sum()}
