"""The Llama family (Touvron et al. 2023): rotary positions, grouped keys and values, RMSNorm, and a gated MLP.

SmolLM2, Mistral, Qwen2 and Qwen3 are this model with other sizes and a few switches.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from vlp.models.attention import PrefixAttention
from vlp.models.kv_cache import LayerCache
from vlp.models.language.base import LanguageModel
from vlp.models.masks import AttentionLayout
from vlp.models.spec import LanguageModelSpec


@dataclass(frozen=True, kw_only=True)
class Spec(LanguageModelSpec):
    family: str = "llama"
    head_transform: bool = False
    head_bias: bool = False
    causal_prefix: bool = True
    kv_heads: int
    rotary_frequencies: list[float]  # There is one for each pair of a head's channels, in radians a position.
    rotary_scale: float = 1.0
    qkv_bias: bool = False  # Qwen2 has this.
    qk_norm: bool = False  # Qwen3 normalises each head's queries and keys.

    @property
    def head_width(self) -> int:
        return 2 * len(self.rotary_frequencies)


class Model(LanguageModel):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, (Block(spec) for _ in range(spec.depth)))
        self.norm = RMSNorm(spec.width, spec.norm_eps)
        # These are not a buffer, which DeepSpeed would round to bf16.
        self._frequencies, self._scale = torch.tensor(spec.rotary_frequencies), spec.rotary_scale

    def encode_positions(self, positions: Tensor) -> Tensor:
        """Return the cosines and the signed sines by which `rotate` turns each token: [tokens, 2, head width]."""
        if self._frequencies.device != positions.device:
            self._frequencies = self._frequencies.to(positions.device)
        angles = positions[:, None] * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([cos, cos, -sin, sin], dim=1).unflatten(1, (2, -1)) * self._scale

    def finish(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden)


class Block(nn.Module):
    """Self-attention and an MLP, each after an RMSNorm and within a residual connection."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_width = spec.heads, spec.kv_heads, spec.head_width
        self.attention_norm = RMSNorm(spec.width, spec.norm_eps)
        self.qkv = nn.Linear(spec.width, (spec.heads + 2 * spec.kv_heads) * spec.head_width, bias=spec.qkv_bias)
        self.query_norm = RMSNorm(spec.head_width, spec.norm_eps) if spec.qk_norm else None
        self.key_norm = RMSNorm(spec.head_width, spec.norm_eps) if spec.qk_norm else None
        self.attention = PrefixAttention()
        self.attention_output = nn.Linear(spec.heads * spec.head_width, spec.width, bias=False)
        self.mlp_norm = RMSNorm(spec.width, spec.norm_eps)
        self.mlp = GatedMlp(spec.width, spec.mlp_width)
        self.dropout = nn.Dropout(0.0)

    def forward(self, hidden: Tensor, layout: AttentionLayout, cache: LayerCache | None = None) -> Tensor:
        """Take and return [tokens, width]."""
        projected = self.qkv(self.attention_norm(hidden)).unflatten(1, (-1, self.head_width))
        query_and_key, value = projected.split([self.heads + self.kv_heads, self.kv_heads], dim=1)
        if self.query_norm and self.key_norm:
            query, key = query_and_key.split([self.heads, self.kv_heads], dim=1)
            query_and_key = torch.cat([self.query_norm(query), self.key_norm(key)], dim=1)
        query, key = rotate(query_and_key, layout.positions).split([self.heads, self.kv_heads], dim=1)
        attended = self.attention_output(self.attention(query, key, value, layout, cache))
        hidden = layout.outputs(hidden) + self.dropout(attended)
        return hidden + self.dropout(self.mlp(self.mlp_norm(hidden)))


class GatedMlp(nn.Module):
    """SwiGLU (Shazeer 2020). One layer gives both the gate and what it gates."""

    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.gate_and_up = nn.Linear(width, 2 * inner_width, bias=False)
        self.down = nn.Linear(inner_width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up = self.gate_and_up(hidden).chunk(2, dim=-1)
        return self.down(silu(gate) * up)


class RMSNorm(nn.RMSNorm):
    """RMSNorm whose weight takes the input's type, which under autocast may be bf16 beside fp32 weights."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """Apply rotary positions (Su et al. 2021) to [tokens, heads, head width]. Channel i is paired with i + half."""
    cos, signed_sin = rotation.to(heads.dtype)[:, :, None].unbind(1)
    return torch.addcmul(heads * cos, heads.roll(heads.shape[2] // 2, dims=2), signed_sin)
