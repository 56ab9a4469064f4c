"""The head that adds location tokens to the unified model's vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from vlp.data.batch import PackedText
from vlp.data.media.tensors import VisualFeatures
from vlp.data.text.sequences import IGNORE_INDEX
from vlp.models.captioner import Captioner, Prompts
from vlp.models.heads import Head
from vlp.models.kv_cache import KVCache
from vlp.models.prefix import Prefix
from vlp.models.spec import ModelSpec
from vlp.models.unified import UnifiedModel, UnifiedState
from vlp.tasks.locations.layers import LocationEmbedding, LocationPredictor, PhraseEmbedding
from vlp.tasks.locations.tokens import LocationTokens


class LocationHead(Head):
    """The base class of the heads for boxes and for events."""

    def __init__(self, spec: ModelSpec, axes: str, bins: int, /, **settings: Any) -> None:
        super().__init__(**settings)
        width = spec.language_model.width
        self.tokens = LocationTokens(spec.language_model.vocabulary_size, axes, bins)
        self.embedding = LocationEmbedding(self.tokens, width)
        self.predictor = LocationPredictor(self.tokens, width)
        self.phrases = PhraseEmbedding(width) if "x" in axes else None

    def extend(self, captioner: Captioner) -> Captioner:
        assert isinstance(captioner, UnifiedModel)
        return LocatingCaptioner(captioner, self)


@dataclass
class LocatingState:
    """The unified model's state, and what the location tokens need beside it."""

    unified: UnifiedState
    table: Tensor  # [images, task and location tokens, 2 × width]
    history: Tensor  # [images, beams, length]: the tokens that each beam has read, padded on the left with start tokens

    def reorder(self, parents: Tensor) -> None:
        self.unified.reorder(parents)
        self.history = self.history.take_along_dim(parents[:, :, None], dim=1)

    def keep(self, images: Tensor) -> None:
        self.unified.keep(images)
        self.table, self.history = self.table[images], self.history[images]


@dataclass(frozen=True)
class LocatingCaptioner:
    """The unified model as a `Captioner` of text and location tokens. It has no weights of its own."""

    network: UnifiedModel
    head: LocationHead

    @property
    def vocabulary_size(self) -> int:
        return self.head.tokens.vocabulary_size

    def __call__(self, visual: VisualFeatures, text: PackedText, smoothing: float = 0.0) -> Tensor:
        prefix = self.network.prefix(visual)
        table = self.head.embedding(prefix.visual_tokens, visual)
        hidden = self._hidden_states(prefix, table, text)
        of_any_text, of_locations = self.head.predictor(text.in_rows(hidden), text.tokens[text.rows], table)

        location = text.targets - self.head.tokens.first
        is_location = location >= 0
        location_losses = -text.at_targets(of_locations).gather(1, location.clamp(min=0)[:, None])[:, 0]
        text_targets = text.targets.masked_fill(is_location, IGNORE_INDEX)
        text_losses = self.network.lm_head(hidden.index_select(0, text.target_indices), text_targets, smoothing)
        gate_losses = -text.at_targets(of_any_text) * (text.targets != IGNORE_INDEX)
        return torch.where(is_location, location_losses, text_losses + gate_losses)

    def loss(self, visual: VisualFeatures, text: PackedText, smoothing: float = 0.0) -> Tensor:
        return (self(visual, text, smoothing) * text.weights).sum()

    def prefill(self, visual: VisualFeatures, prompts: Prompts, beams: int = 1) -> tuple[LocatingState, Tensor]:
        prefix = self.network.prefix(visual)
        table = self.head.embedding(prefix.visual_tokens, visual)
        text, state, last_tokens = self.network.prepare_prefill(prefix, prompts, beams)
        hidden = self._hidden_states(prefix, table, text, state.cache)[last_tokens]
        longest = max(len(prompt) for row in prompts for prompt in row)
        first_tokens = (last_tokens - text.positions[last_tokens])[..., None]
        places = last_tokens[..., None] + torch.arange(1 - longest, 1, device=hidden.device)
        history = text.tokens[torch.maximum(places, first_tokens)].repeat_interleave(beams, dim=1)
        return LocatingState(state, table, history), self._log_probs(hidden, text.tokens[last_tokens], table)

    def decode_step(self, state: LocatingState, tokens: Tensor) -> Tensor:
        added: Tensor | float = 0.0
        if self.head.phrases:
            state.history = torch.cat([state.history, tokens[..., None]], dim=2)
            positions = torch.arange(state.history.shape[2], device=tokens.device)[None]
            added = self._phrases(state.history.flatten(0, 1), positions, queries=1).view(*tokens.shape, -1)
        images = torch.arange(len(tokens), device=tokens.device)[:, None]
        hidden = self.network.next_hidden_states(state.unified, self._token_vectors(tokens, images, state.table), added)
        return self._log_probs(hidden, tokens, state.table)

    def _hidden_states(self, prefix: Prefix, table: Tensor, text: PackedText, cache: KVCache | None = None) -> Tensor:
        added: Tensor | float = 0.0
        if self.head.phrases:
            rows = self._phrases(text.tokens[text.rows], text.positions[text.rows], queries=text.rows.shape[1])
            added = rows.flatten(0, 1).index_select(0, text.places)
        vectors = self._token_vectors(text.tokens, text.image_of_tokens, table)
        return self.network.hidden_states(prefix, text, cache, vectors, added)

    def _token_vectors(self, tokens: Tensor, images: Tensor, table: Tensor) -> Tensor:
        """Look text tokens up in the language model, and location tokens in their image's `table`."""
        first, width = self.head.tokens.first, table.shape[2] // 2
        of_text = self.network.language_model.token_embedding(tokens.clamp(max=first - 1))
        rows = images * table.shape[1] + (tokens - first).clamp(min=0)
        return torch.where(tokens[..., None] < first, of_text, embedding(rows, table.flatten(0, 1)[:, :width]))

    def _phrases(self, tokens: Tensor, positions: Tensor, queries: int) -> Tensor:
        assert self.head.phrases
        is_text = tokens < self.head.tokens.first
        return self.head.phrases(
            self.network.language_model.token_embedding(tokens * is_text), is_text, positions, queries
        )

    def _log_probs(self, hidden: Tensor, last_tokens: Tensor, table: Tensor) -> Tensor:
        of_any_text, of_locations = self.head.predictor(hidden, last_tokens, table)
        of_text = self.network.lm_head(hidden).log_softmax(dim=2, dtype=torch.float32).add_(of_any_text[..., None])
        return torch.cat([of_text, of_locations], dim=2)
