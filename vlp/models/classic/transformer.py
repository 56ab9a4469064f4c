"""A transformer with a separate encoder and decoder (Vaswani et al. 2017), as captioning papers use it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from vlp.data.batch import PackedText
from vlp.models.attention import DotProductAttention
from vlp.models.captioner import DecodingState
from vlp.models.classic.base import Classic
from vlp.models.classic.encoders import Seen
from vlp.models.classic.layers import halves_in_heads, in_heads
from vlp.models.kv_cache import KVCache
from vlp.models.linear import Linear
from vlp.models.masks import padding_mask, sequence_mask
from vlp.models.spec import ModelSpec

Projected = tuple[Tensor, ...]  # keys and values, each [images, heads, length, width / heads]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.query, self.keys, self.out = (
            heads,
            Linear(width, width),
            Linear(width, 2 * width),
            Linear(width, width),
        )
        self.attend = DotProductAttention()

    def project(self, x: Tensor) -> Projected:
        return halves_in_heads(self.keys(x), self.heads)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        return self.out(self.attend(in_heads(self.query(x), self.heads), keys, values, mask))


class EncoderLayer(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        width, inner = spec.language_model.width, spec.language_model.mlp_width
        self.attention, self.dropout = Attention(width, spec.language_model.heads), nn.Dropout(0.0)
        self.feed_forward = nn.Sequential(Linear(width, inner), nn.ReLU(), Linear(inner, width))
        self.first_norm, self.last_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, seen: Seen) -> Tensor:
        return self.finish(self.first_norm(x + self.dropout(self.attention(x, *self.context(x, seen)))))

    def context(self, x: Tensor, seen: Seen) -> tuple[Tensor, ...]:
        """The keys, values and mask that the parts attend with."""
        return (*self.attention.project(x), seen.valid[:, None, None])

    def finish(self, x: Tensor) -> Tensor:
        return self.last_norm(x + self.dropout(self.feed_forward(x)))


class DecoderLayer(EncoderLayer):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.cross = Attention(spec.language_model.width, spec.language_model.heads)
        self.cross_norm = nn.LayerNorm(spec.language_model.width)

    def remember(self, encoded: list[Tensor]) -> Projected:
        """Of the outputs of all the encoder's layers."""
        return self.cross.project(encoded[-1])

    def look(self, x: Tensor, memory: Projected, valid: Tensor) -> Tensor:
        return self.cross(x, *memory, padding_mask(valid))

    def write(self, x: Tensor, words: Projected, mask: Tensor, memory: Projected, valid: Tensor) -> Tensor:
        x = self.first_norm(x + self.dropout(self.attention(x, *words, mask)))
        return self.finish(self.cross_norm(x + self.dropout(self.look(x, memory, valid))))


@dataclass
class _State:
    cache: KVCache
    pooled: Tensor
    memories: list[Projected]
    valid: Tensor

    def reorder(self, parents: Tensor) -> None:
        self.cache.reorder(parents)

    def keep(self, images: Tensor) -> None:
        self.cache.keep(images)
        self.pooled = self.pooled[images]
        self.memories, self.valid = [tuple(one[images] for one in own) for own in self.memories], self.valid[images]


class Decoder(Classic):
    """Each side has `--model.depth` layers. Positions are learned, and the pooled image is added to every word."""

    encoder_layer: type[EncoderLayer] = EncoderLayer
    decoder_layer: type[DecoderLayer] = DecoderLayer

    def build(self) -> None:
        depth = range(self.spec.architecture.depth)
        self.positions = nn.Embedding(self.spec.language_model.max_positions, self.width)
        self.encoder = nn.ModuleList(self.encoder_layer(self.spec) for _ in depth)
        self.layers: Any = nn.ModuleList(self.decoder_layer(self.spec) for _ in depth)

    def hidden_states(self, seen: Seen, text: PackedText) -> tuple[Tensor, None]:
        x = self._embedded(text.tokens[text.rows], text.positions[text.rows], seen.pooled)
        mask = sequence_mask(text)[:, None]
        for layer, memory in zip(self.layers, self._memories(seen), strict=True):
            x = layer.write(x, layer.attention.project(x), mask, memory, seen.valid)
        return x.flatten(0, 1).index_select(0, text.places), None

    def initial_state(self, seen: Seen, beams: int) -> DecodingState:
        memories = self._memories(seen)
        cache = KVCache(len(self.layers), visible=seen.valid.new_zeros(len(seen.valid), beams, 0))
        return _State(cache, seen.pooled, memories, seen.valid)

    def next_hidden_states(self, state: _State, tokens: Tensor) -> Tensor:
        x = self._embedded(tokens, state.cache.positions, state.pooled)
        mask = state.cache.extend()
        for layer, cache, memory in zip(self.layers, state.cache.layers, state.memories, strict=True):
            keys, values = layer.attention.project(x)
            x = layer.write(x, cache.append(keys, values, capacity=mask.shape[3]), mask, memory, state.valid)
        return x

    def _embedded(self, tokens: Tensor, positions: Tensor, pooled: Tensor) -> Tensor:
        return self.embed(tokens) + (self.positions(positions) + pooled[:, None]) / 2

    def _memories(self, seen: Seen) -> list[Projected]:
        encoded = [seen.parts]
        for layer in self.encoder:
            encoded.append(layer(encoded[-1], seen))
        return [layer.remember(encoded[1:]) for layer in self.layers]
