"""The unified model as two modules whose inputs and outputs are plain tensors, which is what ONNX needs.

The encoder turns an image into visual tokens. The decoder reads a row of tokens in which a negative one stands for the
next visual token, and takes and returns its KV cache. So one decoder serves for the prefill and for every later step,
with any template, and its weights are stored once.
"""

import torch
from torch import Tensor, nn

from vlp.data.media.tensors import Pixels, VisualFeatures
from vlp.models.language.base import TextInput
from vlp.models.masks import AttentionLayout
from vlp.models.unified import UnifiedModel


class PixelEncoder(nn.Module):
    """The vision encoder and the projector."""

    def __init__(self, network: UnifiedModel) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Turn uint8 [batch, frames, size, size, 3] into visual tokens [batch, n, width] and their summary."""
        prefix = self.network.projector(self.network.see(Pixels(pixels)))
        return prefix.visual_tokens, prefix.summary


class PictureEncoder(PixelEncoder):
    """A chat model's encoder. It sees each picture alone, so it takes any number of them, be they tiles or frames."""

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        batch, pictures = pixels.shape[:2]
        visual_tokens, summary = super().forward(pixels.flatten(0, 1)[:, None])
        return visual_tokens.unflatten(0, (batch, pictures)).flatten(1, 2), summary.unflatten(0, (batch, pictures))[
            :, 0
        ]


class FeatureEncoder(nn.Module):
    """The projector of a model that takes stored features."""

    def __init__(self, network: UnifiedModel) -> None:
        super().__init__()
        self.projector = network.projector

    def forward(self, features: Tensor, boxes: Tensor, times: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Take the fields of `VisualFeatures`, and return visual tokens [batch, n, width] and their summary."""
        prefix = self.projector(VisualFeatures(features, boxes, times))
        return prefix.visual_tokens, prefix.summary


class _GrowingCache:
    """One block's keys and values. A graph cannot write in place, so this joins the new ones to the old."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys, values

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.keys, self.values = torch.cat([self.keys, keys], dim=2), torch.cat([self.values, values], dim=2)
        return self.keys, self.values


class _RowAttention(nn.Module):
    """Attention within one row of tokens for each image. In a graph it takes the place of `PrefixAttention`."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, cache: _GrowingCache
    ) -> Tensor:
        """Take [tokens, heads, head width] and return [tokens, width]. Several heads may share a key and a value."""
        batch, _, length, _ = layout.text_mask.shape
        _, kv_heads, head_width = key.shape
        keys, values = cache.append(
            *(tensor.reshape(batch, length, kv_heads, head_width).transpose(1, 2) for tensor in (key, value))
        )
        # The heads that share a key are laid along the queries, so that no key is copied.
        group = query.shape[1] // kv_heads
        queries = query.reshape(batch, length, kv_heads, group, head_width).permute(0, 2, 3, 1, 4).flatten(2, 3)
        scores = (queries * head_width**-0.5 @ keys.transpose(2, 3)).unflatten(2, (group, length))
        weights = torch.where(layout.text_mask[:, None], scores, -torch.inf).softmax(dim=4)
        attended = (weights.flatten(2, 3) @ values).unflatten(2, (group, length))
        return attended.permute(0, 3, 1, 2, 4).reshape(batch * length, query.shape[1] * head_width)


class Decoder(nn.Module):
    """The language model and the LM head. It changes the network's attention, which then serves nothing else."""

    in_head: Tensor  # bool [vocabulary], the tokens over which the LM head shares its probability
    forbidden: Tensor  # bool [vocabulary]

    def __init__(self, network: UnifiedModel, forbidden_tokens: list[int]) -> None:
        super().__init__()
        self.language_model, self.lm_head = network.language_model, network.lm_head
        for block in self.language_model.blocks:
            block.attention = _RowAttention()
        vocabulary, allowed = torch.arange(network.vocabulary_size), self.lm_head.allowed_tokens
        self.register_buffer("in_head", torch.isin(vocabulary, vocabulary if allowed is None else allowed))
        self.register_buffer("forbidden", torch.isin(vocabulary, torch.tensor(forbidden_tokens)))
        self.lm_head.limit_to(None)  # A limited head would gather its rows again at every step.

    def empty_cache_shape(self, batch: int) -> list[int]:
        """Return [blocks, keys and values, batch, heads, no tokens, head width]."""
        spec = self.language_model.spec
        head_width = getattr(spec, "head_width", spec.width // spec.heads)
        return [spec.depth, 2, batch, getattr(spec, "kv_heads", spec.heads), 0, head_width]

    def forward(self, tokens: Tensor, visual_tokens: Tensor, summary: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        """Read [batch, length] tokens. Return the next one's log-probabilities and the longer cache."""
        batch, length = tokens.shape
        places = torch.arange(past.shape[4] + length)
        positions = places[past.shape[4] :]
        visible = places <= positions[:, None]
        if not self.language_model.spec.causal_prefix:  # The visual tokens then come first, and see each other.
            visible = visible | (places < visual_tokens.shape[1])
        encoded_positions = self.language_model.encode_positions(positions.repeat(batch))
        layout = AttentionLayout(encoded_positions, text_mask=visible.expand(batch, 1, -1, -1))

        hidden = self._embed(tokens, positions, visual_tokens, summary)
        caches = [_GrowingCache(*layer.unbind()) for layer in past.unbind()]
        for block, cache in zip(self.language_model.blocks, caches, strict=True):
            hidden = block(hidden, layout, cache)
        last_tokens = self.language_model.finish(hidden.unflatten(0, (batch, length))[:, -1])
        logits = torch.where(self.in_head, self.lm_head(last_tokens), -torch.inf)
        log_probs = torch.where(self.forbidden, -torch.inf, logits.log_softmax(dim=1))
        present = torch.stack([tensor for cache in caches for tensor in (cache.keys, cache.values)])
        return log_probs, present.unflatten(0, (len(caches), 2))

    def _embed(self, tokens: Tensor, positions: Tensor, visual_tokens: Tensor, summary: Tensor) -> Tensor:
        """Return the first block's input, [batch × length, width], with a visual token in each slot."""
        batch, count, width = visual_tokens.shape
        text_positions = (positions - count).clamp(min=0).repeat(batch)
        vectors = self.language_model.token_embedding(tokens.clamp(min=0)).flatten(0, 1)
        conditioning = summary[:, None].expand(-1, tokens.shape[1], -1).flatten(0, 1)
        text = self.language_model.embed(TextInput(vectors, text_positions, 0 * text_positions, conditioning))

        is_slot = tokens < 0
        slot_numbers = (is_slot.long().cumsum(dim=1) - 1).clamp(min=0)
        in_slots = visual_tokens.gather(1, slot_numbers[..., None].expand(-1, -1, width))
        return torch.where(is_slot.flatten()[:, None], in_slots.flatten(0, 1), text + conditioning)
