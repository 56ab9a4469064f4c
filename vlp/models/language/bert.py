"""BERT's transformer, as both encoder and decoder."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint

from vlp.data.batch import PackedText
from vlp.models.attention import attend
from vlp.models.kv_cache import Cache, Prefix
from vlp.models.config import StackShape
from vlp.kernels.dropout import Dropout
from vlp.models.linear import Linear, linear
from vlp.models.masks import image_mask, text_mask


class Layer(nn.Module):
    """A post-norm block, with one way in for images, one for packed text, and one for the next word."""

    def __init__(self, shape: StackShape, dropout: float) -> None:
        super().__init__()
        self.heads, self.width = shape.heads, shape.width
        self.qkv = Linear(shape.width, 3 * shape.width)
        self.out = Linear(shape.width, shape.width)
        self.attention_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.up = Linear(shape.width, shape.inner_width)
        self.down = Linear(shape.inner_width, shape.width)
        self.output_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.dropout = Dropout(dropout)

    def read_image(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = self._heads(self.qkv(x))
        if not torch.is_grad_enabled():  # as views, they would keep the queries in memory
            key, value = key.contiguous(), value.contiguous()
        return self._finish(x, attend(query, key, value, mask)), key, value

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, ...]:
        return self._heads(linear(x, self.qkv.weight, self.qkv.bias, rows=slice(self.width, None)))

    def read_text(self, x: Tensor, image_key: Tensor, image_value: Tensor, text: PackedText, mask: Tensor) -> Tensor:
        """`x` is [packed, width]."""
        query, key, value = self._heads(text.in_rows(self.qkv(x)))
        attended = attend(query, torch.cat([image_key, key], 2), torch.cat([image_value, value], 2), mask)
        return self._finish(x, attended.flatten(0, 1).index_select(0, text.places))

    def read_next(self, x: Tensor, keys: Tensor, values: Tensor, slots: slice, mask: Tensor) -> Tensor:
        """`x` is [images, beams, width]. Its keys and values are written to those `slots` of `keys` and `values`."""
        query, keys[:, :, slots], values[:, :, slots] = self._heads(self.qkv(x))
        return self._finish(x, attend(query, keys, values, mask))

    def _heads(self, projected: Tensor) -> tuple[Tensor, ...]:
        """[batch, length, n × width] gives n of [batch, heads, length, width / heads]."""
        split = projected.unflatten(2, (-1, self.heads, self.width // self.heads))
        return tuple(part.transpose(1, 2) for part in split.unbind(2))

    def _finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self.attention_norm(x + self.dropout(self.out(attended)))
        wide = linear(x, self.up.weight, self.up.bias, activation="gelu")
        return self.output_norm(x + self.dropout(self.down(wide)))


class Stack(nn.Module):
    """BERT (Devlin et al. 2019), without dropout on the attention weights, which would rule out fused kernels on a CPU.

    The image never sees the text. So its keys and values are computed once, and serve every caption, question and beam.
    """

    def __init__(self, shape: StackShape, dropout: float) -> None:
        super().__init__()
        self.words = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Embedding(shape.positions, shape.width)
        self.segments = nn.Embedding(2, shape.width)  # 0 is left to right, 1 is bidirectional
        self.embedding_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.dropout = Dropout(dropout)
        self.layers: Any = nn.ModuleList(Layer(shape, dropout) for _ in range(shape.depth))
        self.recompute = False

    def read_image(self, x: Tensor, summary: Tensor, valid: Tensor | None) -> Prefix:
        keys, values, mask = [], [], image_mask(valid)
        for layer in self.layers[:-1]:
            x, key, value = self._run(layer.read_image, x, mask)
            keys.append(key)
            values.append(value)
        key, value = self.layers[-1].keys_and_values(x)  # nothing reads the last layer's output for the image
        return Prefix([*keys, key], [*values, value], summary, valid)

    def no_image(self, rows: int) -> Prefix:
        """For text that is read alone."""
        layer, zeros = self.layers[0], self.words.weight.new_zeros
        nothing = [zeros(rows, layer.heads, 0, layer.width // layer.heads)] * len(self.layers)
        return Prefix(nothing, nothing, zeros(rows, layer.width), None)

    def read_text(self, text: PackedText, prefix: Prefix, added: Tensor | float = 0.0) -> Tensor:
        """[packed, width]. `added` joins each token's embedding."""
        mask = text_mask(text, prefix.parts, prefix.valid)
        images = text.image_of_tokens
        words = self._look_up(text.tokens, prefix.marks, images)
        x = self._embed(words, text.positions, text.bidirectional, prefix.summary.index_select(0, images) + added)
        for layer, key, value in zip(self.layers, prefix.keys, prefix.values, strict=True):
            x = self._run(layer.read_text, x, key, value, text, mask)
        return x

    def read_next(self, tokens: Tensor, cache: Cache, added: Tensor | float = 0.0) -> Tensor:
        """[images, beams] gives [images, beams, width]."""
        words = self._look_up(tokens, cache.marks, torch.arange(len(tokens), device=tokens.device)[:, None])
        x = self._embed(words, cache.positions, torch.zeros_like(tokens), cache.summary[:, None] + added)
        slots, mask = cache.extend()
        for layer, keys, values in zip(self.layers, cache.keys, cache.values, strict=True):
            x = layer.read_next(x, keys, values, slots, mask)
        return x

    def _look_up(self, tokens: Tensor, marks: Tensor | None, images: Tensor) -> Tensor:
        if marks is None:
            return self.words(tokens)
        vocabulary, width = self.words.weight.shape
        mark = embedding(images * marks.shape[1] + (tokens - vocabulary).clamp(min=0), marks.flatten(0, 1)[:, :width])
        return torch.where(tokens[..., None] < vocabulary, self.words(tokens.clamp(max=vocabulary - 1)), mark)

    def _embed(self, words: Tensor, positions: Tensor, segments: Tensor, summary: Tensor) -> Tensor:
        # These few rows each gather hundreds of gradients, too many to add up in bf16.
        where = embedding(positions, self.positions.weight.float()) + embedding(segments, self.segments.weight.float())
        return self.dropout(self.embedding_norm((words + where).to(words.dtype)) + summary)

    def _run(self, block: Callable[..., Any], *inputs: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(block, *inputs, use_reentrant=False)
        return block(*inputs)
