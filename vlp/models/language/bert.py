"""BERT (Devlin et al. 2019): learned positions, segment embeddings, and post-norm blocks."""

from torch import Tensor, nn
from torch.nn.functional import embedding, gelu

from vlp.models.attention import PrefixAttention
from vlp.models.kv_cache import LayerCache
from vlp.models.language.base import LanguageModel, TextInput
from vlp.models.masks import AttentionLayout
from vlp.models.spec import LanguageModelSpec

Spec = LanguageModelSpec


class Model(LanguageModel):
    """Visual tokens get no position or segment. Each sequence's positions begin at 0, as in BERT's training."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, (Block(spec) for _ in range(spec.depth)))
        self.position_embedding = Float32Embedding(spec.max_positions, spec.width)
        self.segment_embedding = Float32Embedding(2, spec.width)  # Segment 0 is causal, and 1 is bidirectional.
        self.embedding_norm = nn.LayerNorm(spec.width, spec.norm_eps)

    def embed(self, text: TextInput) -> Tensor:
        where = self.position_embedding(text.positions) + self.segment_embedding(text.bidirectional)
        return self.embedding_norm((text.vectors + where).to(text.vectors.dtype))

    def initialise_visual_norm(self, norm: nn.LayerNorm) -> None:
        norm.load_state_dict(self.embedding_norm.state_dict())


class Block(nn.Module):
    """Self-attention and an MLP, each followed by a residual connection and a LayerNorm."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.heads = spec.heads
        self.qkv = nn.Linear(spec.width, 3 * spec.width)
        self.attention = PrefixAttention()
        self.attention_output = nn.Linear(spec.width, spec.width)
        self.attention_norm = nn.LayerNorm(spec.width, spec.norm_eps)
        self.mlp = GeluMlp(spec.width, spec.mlp_width)
        self.mlp_norm = nn.LayerNorm(spec.width, spec.norm_eps)
        self.dropout = nn.Dropout(0.0)

    def forward(self, hidden: Tensor, layout: AttentionLayout, cache: LayerCache | None = None) -> Tensor:
        """Take and return [tokens, width]."""
        query, key, value = self.qkv(hidden).unflatten(1, (3, self.heads, -1)).unbind(1)
        attended = self.attention_output(self.attention(query, key, value, layout, cache))
        hidden = self.attention_norm(layout.outputs(hidden) + self.dropout(attended))
        return self.mlp_norm(hidden + self.dropout(self.mlp(hidden)))


class GeluMlp(nn.Module):
    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, inner_width), nn.Linear(inner_width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down(gelu(self.up(hidden)))


class Float32Embedding(nn.Embedding):
    """An embedding with few rows. Each row gathers hundreds of gradients, which are too many to add up in bf16."""

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self.weight.float())
