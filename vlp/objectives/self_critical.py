"""Learning from the score of the model's own captions."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from vlp.data.batch import Batch, map_tensors, pack
from vlp.data.text.sequences import causal_sequence
from vlp.data.text.tokenizer import Tokenizer
from vlp.metrics.cider import CiderReward
from vlp.models.captioner import Captioner, Policy
from vlp.objectives.objective import Objective
from vlp.generation import Decoding, Hypothesis, Vocabulary, search

TEMPERATURE = 0.7  # after label smoothing, plain samples are mostly gibberish, whose rewards say little


class SelfCritical(Objective):
    """Self-critical sequence training (Rennie et al. 2017), rewarded with CIDEr-D.

    A sample's baseline is the mean reward of the image's other samples (Luo 2020), not that of a greedy caption.
    """

    def __init__(
        self,
        network: Captioner,
        tokenizer: Tokenizer,
        vocabulary: Vocabulary,
        references: Iterable[Sequence[str]],
        samples: int,
        max_length: int,
    ) -> None:
        super().__init__(network)
        self._tokenizer, self._vocabulary, self._samples = tokenizer, vocabulary, samples
        self._reward = CiderReward(references)
        # The gradient is right only for the distribution that drew the samples, so that has no rule but the policy's.
        self._policy = Policy(TEMPERATURE, vocabulary.unwritable)
        self._decoding = Decoding(sample=True, temperature=TEMPERATURE, min_length=0, max_length=max_length)

    def train(self, mode: bool = True) -> "SelfCritical":
        """With dropout, the model that is corrected would not be the one that drew the samples."""
        return super().train(False)

    def counts(self, batch: Batch) -> dict[str, int]:
        return dict.fromkeys(("loss", "reward"), self._samples * sum(map(bool, batch.texts)))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        visual, device = self.network.see(batch.inputs), batch.text.tokens.device
        prompts: list[list[list[int]]] = [[[]] * self._samples] * len(batch.texts)
        found = search(self.network, visual, self._vocabulary, self._decoding, prompts, batch.seeds)
        torch.clear_autocast_cache()  # the weights were cast without gradients
        drawn = [
            [best for best, *_ in groups] if texts else [] for groups, texts in zip(found, batch.texts, strict=True)
        ]

        rewards = self._rewards([row for row in drawn if row], [texts for texts in batch.texts if texts]).to(device)
        others = (rewards.sum(dim=1, keepdim=True) - rewards) / (self._samples - 1)
        advantages = torch.cat([(rewards - others).flatten(), rewards.new_zeros(1)])  # padding is sentence -1
        start, end, _ = self._vocabulary
        sentences = [[causal_sequence(start, one.tokens + [end] * one.ended) for one in row] for row in drawn]
        text = map_tensors(lambda tensor: tensor.to(device), pack(sentences))
        losses = self.network(visual, text, policy=self._policy)
        return {"loss": (losses * advantages[text.sequence_of_targets]).sum(), "reward": rewards.sum()}

    def _rewards(self, drawn: list[list[Hypothesis]], references: list[tuple[str, ...]]) -> Tensor:
        if not drawn:
            return torch.zeros(0, self._samples)
        captions = [[self._tokenizer.decode(one.tokens) for one in row] for row in drawn]
        return torch.from_numpy(
            self._reward(captions, [[one.ended for one in row] for row in drawn], references)
        ).float()
