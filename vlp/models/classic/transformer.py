"""A transformer with a separate encoder and decoder (Vaswani et al. 2017), as captioning papers use it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from vlp.data.batch import PackedText
from vlp.data.media.tensors import VisualFeatures
from vlp.models.attention import attend
from vlp.models.kv_cache import Cache, Prefix
from vlp.models.captioner import State
from vlp.models.classic.base import Classic
from vlp.models.classic.encoders import Seen
from vlp.models.classic.layers import halves_in_heads, in_heads
from vlp.models.config import ModelSpec
from vlp.kernels.dropout import Dropout
from vlp.models.linear import Linear
from vlp.models.masks import image_mask, text_mask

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

    def project(self, x: Tensor) -> Projected:
        return halves_in_heads(self.keys(x), self.heads)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        return self.out(attend(in_heads(self.query(x), self.heads), keys, values, mask))


class EncoderLayer(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        width, inner = spec.stack.width, spec.stack.inner_width
        self.attention, self.dropout = Attention(width, spec.stack.heads), Dropout(spec.config.dropout)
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
        self.cross = Attention(spec.stack.width, spec.stack.heads)
        self.cross_norm = nn.LayerNorm(spec.stack.width)

    def remember(self, encoded: list[Tensor]) -> Projected:
        """Of the outputs of all the encoder's layers."""
        return self.cross.project(encoded[-1])

    def look(self, x: Tensor, memory: Projected, valid: Tensor) -> Tensor:
        return self.cross(x, *memory, image_mask(valid))

    def write(self, x: Tensor, words: Projected, mask: Tensor, memory: Projected, valid: Tensor) -> Tensor:
        x = self.first_norm(x + self.dropout(self.attention(x, *words, mask)))
        return self.finish(self.cross_norm(x + self.dropout(self.look(x, memory, valid))))


@dataclass
class _State:
    words: Cache
    memories: list[Projected]
    valid: Tensor

    def reorder(self, parents: Tensor) -> None:
        self.words.reorder(parents)

    def keep(self, images: Tensor) -> None:
        self.words.keep(images)
        self.memories, self.valid = [tuple(one[images] for one in own) for own in self.memories], self.valid[images]


class Decoder(Classic):
    """Each side has `--model.depth` layers. Positions are learned, and the pooled image is added to every word."""

    encoder_layer: type[EncoderLayer] = EncoderLayer
    decoder_layer: type[DecoderLayer] = DecoderLayer

    def build(self) -> None:
        depth = range(self.spec.config.depth)
        self.positions = nn.Embedding(self.spec.stack.positions, self.width)
        self.encoder = nn.ModuleList(self.encoder_layer(self.spec) for _ in depth)
        self.layers: Any = nn.ModuleList(self.decoder_layer(self.spec) for _ in depth)

    def read(self, seen: Seen, text: PackedText) -> tuple[Tensor, None]:
        x = self._embedded(text.tokens[text.rows], text.positions[text.rows], seen.pooled)
        mask = text_mask(text, 0, None)
        for layer, memory in zip(self.layers, self._memories(seen), strict=True):
            x = layer.write(x, layer.attention.project(x), mask, memory, seen.valid)
        return x.flatten(0, 1).index_select(0, text.places), None

    def start(self, visual: VisualFeatures, beams: int) -> State:
        memories = self._memories(seen := self.look(visual))
        keys, values = ([own[0][:, :, :0] for own in memories] for _ in range(2))
        return _State(Cache(Prefix(keys, values, seen.pooled, None), beams), memories, seen.valid)

    def read_next(self, state: _State, tokens: Tensor) -> Tensor:
        cache = state.words
        x = self._embedded(tokens, cache.positions, cache.summary)
        slots, mask = cache.extend()
        for layer, keys, values, memory in zip(self.layers, cache.keys, cache.values, state.memories, strict=True):
            keys[:, :, slots], values[:, :, slots] = layer.attention.project(x)
            x = layer.write(x, (keys, values), mask, memory, state.valid)
        return x

    def _embedded(self, tokens: Tensor, positions: Tensor, pooled: Tensor) -> Tensor:
        return self.embed(tokens) + (self.positions(positions) + pooled[:, None]) / 2

    def _memories(self, seen: Seen) -> list[Projected]:
        encoded = [seen.parts]
        for layer in self.encoder:
            encoded.append(layer(encoded[-1], seen))
        return [layer.remember(encoded[1:]) for layer in self.layers]
