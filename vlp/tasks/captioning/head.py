"""What a captioner remembers beyond its language model: its styles, its novel words and its topics."""

from collections.abc import Sequence

from torch import Tensor, nn

from vlp.models.heads import Head
from vlp.models.spec import ModelSpec


class CaptionHead(Head):
    """It has no weights. `novel_words` were learned from labels alone, and are scored by their F1."""

    name = "captions"

    def __init__(self, spec: ModelSpec, styles: Sequence[str] = (), novel_words: Sequence[str] = ()) -> None:
        super().__init__(styles=list(styles), novel_words=list(novel_words))
        self.styles, self.novel_words = list(styles), list(novel_words)


class TopicHead(Head):
    """Predicts a clip's topics, for the interpretive loss. Each of `topics` is a list of its likeliest words."""

    name = "topics"

    def __init__(self, spec: ModelSpec, topics: Sequence[Sequence[str]]) -> None:
        self.topics = [list(words) for words in topics]
        super().__init__(topics=self.topics)
        width = spec.language_model.width
        self.layers = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, len(topics)))

    def forward(self, pooled: Tensor) -> Tensor:
        """Turn [clips, width] into fp32 [clips, topics], from 0 to 1."""
        return self.layers(pooled).float().sigmoid()

    def continues(self, old: Head) -> bool:
        """Never take over old weights, since every run finds its topics anew."""
        return False


def learned_styles(network: nn.Module) -> list[str]:
    head = CaptionHead.find(network)
    return head.styles if head else []
