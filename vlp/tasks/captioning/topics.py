"""The interpretive loss (Dong et al. 2017), which makes a clip's features say what the clip is about."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlp.data.batch import Batch
from vlp.data.sample import Sample
from vlp.errors import UserError, some
from vlp.objectives.language_modelling import LanguageModelling
from vlp.objectives.objective import Objective
from vlp.tasks.captioning.head import TopicHead

_WORDS_SHOWN = 8


class Topics(NamedTuple):
    words: list[list[str]]  # These are each topic's likeliest words.
    of_clips: dict[Hashable, np.ndarray]  # A clip has 1 for each topic with more than an even share of it, and else 0.


def find_topics(clips: Sequence[Sample], count: int, seed: int) -> Topics:
    """Find `count` topics in the clips' captions, by latent Dirichlet allocation."""
    from sklearn.decomposition import LatentDirichletAllocation
    from sklearn.feature_extraction.text import CountVectorizer

    counter = CountVectorizer(stop_words="english", max_features=5000)
    try:
        counts = counter.fit_transform(" ".join(caption.text for caption in clip.texts) for clip in clips)
    except ValueError:
        raise UserError("--topics: the captions hold no words to make topics of") from None
    lda = LatentDirichletAllocation(count, random_state=seed % 2**32)
    has_topic = (lda.fit_transform(counts) > 1 / count).astype(np.float32)
    words = counter.get_feature_names_out()[np.argsort(-lda.components_)[:, :_WORDS_SHOWN]]
    return Topics(words.tolist(), {clip.key: row for clip, row in zip(clips, has_topic, strict=True)})


class WithTopics(Objective):
    """Language modelling, plus the squared error of each clip's predicted topics.

    A clip counts once for each of its targets, so that both losses are divided by the same count.
    """

    def __init__(
        self, language_modelling: LanguageModelling, topics: Mapping[Hashable, np.ndarray], weight: float
    ) -> None:
        super().__init__(language_modelling.network)
        self._language_modelling, self._topics, self._weight = language_modelling, topics, weight

    def counts(self, batch: Batch) -> dict[str, int]:
        return self._language_modelling.counts(batch) | {"interpretive": batch.targets}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        visual, text = self.network.see(batch.inputs), batch.text
        sums = self._language_modelling.sums(visual, batch)
        predicted = TopicHead.of(self.network)(self.network.pooled(visual))
        no_topics = np.zeros(predicted.shape[1], np.float32)
        wanted = torch.from_numpy(np.stack([self._topics.get(key, no_topics) for key in batch.keys]))
        errors = (predicted - wanted.to(predicted.device, non_blocking=True)).square().sum(dim=1)
        interpretive = (errors.index_select(0, text.image_of_tokens[text.target_indices]) * text.weights).sum()
        return sums | {"loss": sums["loss"] + self._weight * interpretive, "interpretive": interpretive}


def topic_table(topics: Sequence[Sequence[str]], predicted: Mapping[Hashable, np.ndarray]) -> list[list[str]]:
    """Return the report's table: each topic's words, and the clips that it is predicted for."""
    keys, by_topic = list(predicted), np.stack(list(predicted.values())).T
    rows = [
        [", ".join(words), f"{(strengths > 0.5).mean():.0%}", some(keys[clip] for clip in np.argsort(-strengths)[:3])]
        for words, strengths in zip(topics, by_topic, strict=True)
    ]
    return [["Its words", "Clips that it is predicted for", "Most strongly"], *rows]
