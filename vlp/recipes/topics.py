"""The topics of a data set's captions, for the interpretive loss and the report."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from vlp.data.sample import Sample
from vlp.errors import UserError, some

_WORDS_SHOWN = 8


def find_topics(clips: Sequence[Sample], count: int, seed: int) -> tuple[list[list[str]], dict[Hashable, np.ndarray]]:
    """Each LDA topic's likeliest words; and for each clip 1 where a topic has more than an even share, else 0."""
    from sklearn.decomposition import LatentDirichletAllocation
    from sklearn.feature_extraction.text import CountVectorizer

    counter = CountVectorizer(stop_words="english", max_features=5000)
    try:
        counts = counter.fit_transform(" ".join(clip.texts) for clip in clips)
    except ValueError:
        raise UserError("--topics: the captions hold no words to make topics of") from None
    lda = LatentDirichletAllocation(count, random_state=seed % 2**32)
    has_topic = (lda.fit_transform(counts) > 1 / count).astype(np.float32)
    words = counter.get_feature_names_out()[np.argsort(-lda.components_)[:, :_WORDS_SHOWN]]
    return words.tolist(), {clip.key: row for clip, row in zip(clips, has_topic, strict=True)}


def topic_table(topics: Sequence[Sequence[str]], predicted: Mapping[Hashable, np.ndarray]) -> list[list[str]]:
    keys, strengths = list(predicted), np.stack(list(predicted.values()))
    rows = [
        [", ".join(words), f"{(own > 0.5).mean():.0%}", some(keys[clip] for clip in np.argsort(-own)[:3])]
        for words, own in zip(topics, strengths.T, strict=True)
    ]
    return [["Its words", "Clips that it is predicted for", "Most strongly"], *rows]
