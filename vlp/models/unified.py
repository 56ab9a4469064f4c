"""The unified encoder-decoder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from vlp.data.batch import PackedText
from vlp.tasks.locations.tokens import SPAN, LocationTokens
from vlp.data.text.sequences import IGNORE_INDEX
from vlp.data.media.tensors import VisualFeatures
from vlp.models.kv_cache import Cache, Prefix
from vlp.models.captioner import Policy, State
from vlp.models.config import ModelSpec
from vlp.tasks.retrieval.head import Embedder
from vlp.models.linear import Linear
from vlp.tasks.locations.head import Marker
from vlp.models.network import Network
from vlp.models.projector import Projector, mean_of
from vlp.models.language.bert import Stack
from vlp.tasks.events.head import Timeline


class UnifiedModel(Network):
    """Unified VLP (Zhou et al. 2020): one stack whose mask decides whether it encodes or decodes.

    It departs from the paper in three ways. A tower trained end to end replaces the detector. Left-to-right prediction
    replaces masked seq2seq, so every token is trained. And the image never sees the text.
    """

    def __init__(self, spec: ModelSpec, backbone: nn.Module | None) -> None:
        super().__init__(spec, backbone)
        shape = spec.stack
        self.projector = Projector(spec)
        self.stack = Stack(shape, spec.config.dropout)
        for module in (*self.projector.modules(), *self.stack.modules(), *self.head.modules()):
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=(3 * shape.width) ** -0.5)  # BERT's 0.02 at BERT's width
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        self.answer_head = _answer_head(shape.width, spec.answers) if spec.answers else None
        self.embedder = Embedder(spec) if spec.embeds else None
        self.new_marks(spec.marks)

    def start_from(self, bert: dict[str, Tensor]) -> None:
        self.load_state_dict(bert, strict=False)
        # The first layer then meets pictures at the scale that it knows from words.
        self.projector.norm.load_state_dict(self.stack.embedding_norm.state_dict())

    def forward(self, visual: VisualFeatures, text: PackedText, smoothing: float = 0.0, policy: Policy | None = None) -> Tensor:
        words = self.stack.words.weight
        if self.marker is None:
            return self.head.losses(self.read(visual, text), words, text.targets, smoothing, policy)
        assert policy is None, "times and boxes are never sampled"
        prefix = self._prefix(visual)
        hidden = self.stack.read_text(text, prefix, self._phrases(text))
        asked = hidden.index_select(0, text.target_indices)
        mark, where = text.targets - len(words), text.places[text.target_indices]
        of_words, of_marks = self.marker(text.in_rows(hidden), text.tokens[text.rows], prefix.marks)
        as_mark = -of_marks.flatten().index_select(0, where * of_marks.shape[2] + mark.clamp(min=0))
        as_word = self.head.losses(asked, words, text.targets.masked_fill(mark >= 0, IGNORE_INDEX), smoothing)
        as_word = as_word - of_words.flatten().index_select(0, where) * (text.targets != IGNORE_INDEX)
        return torch.where(mark >= 0, as_mark, as_word)

    def read(self, visual: VisualFeatures, text: PackedText) -> Tensor:
        """The stack's output where something is asked: [targets, width]."""
        return self.stack.read_text(text, self._prefix(visual)).index_select(0, text.target_indices)

    def start(self, visual: VisualFeatures, beams: int) -> State:
        return Cache(self._prefix(visual), beams)

    def step(self, state: State, tokens: Tensor) -> Tensor:
        cache = cast(Cache, state)
        hidden = self.stack.read_next(tokens, cache, self._next_phrases(tokens, cache))
        logits = self.head.logits(hidden, self.stack.words.weight)
        if self.marker is None:
            return logits
        of_words, of_marks = self.marker(hidden, tokens, cache.marks)
        return torch.cat([logits.log_softmax(dim=2, dtype=torch.float32).add_(of_words[..., None]), of_marks], dim=2)

    def _phrases(self, text: PackedText) -> Tensor | float:
        if not (self.marker and self.marker.phrase):
            return 0.0
        rows = self.marker.phrases(text.tokens[text.rows], text.positions[text.rows], self.stack.words)
        return rows.flatten(0, 1).index_select(0, text.places)

    def _next_phrases(self, tokens: Tensor, cache: Cache) -> Tensor | float:
        if not (self.marker and self.marker.phrase):
            return 0.0
        cache.tokens = torch.cat([cache.tokens, tokens[..., None]], dim=2)
        positions = torch.arange(cache.tokens.shape[2], device=tokens.device)[None]
        return self.marker.phrases(cache.tokens.flatten(0, 1), positions, self.stack.words, 1).view(*tokens.shape, -1)

    def _prefix(self, visual: VisualFeatures) -> Prefix:
        parts, summary = self.projector(visual)
        prefix = self.stack.read_image(parts, summary, visual.valid)
        return prefix._replace(marks=self.marker.table(parts, visual)) if self.marker else prefix

    def pooled(self, visual: VisualFeatures) -> Tensor:
        parts, summary = self.projector(visual)
        return mean_of(parts, visual.shown) + summary

    def flops(self, images: int, parts: int, tokens: int, sentences: int) -> float:
        shape = self.spec.stack
        block = 2 * shape.width * (4 * shape.width + 2 * shape.inner_width)
        attention = 4 * shape.width  # for each query and key
        last_layer_and_projector = 2 * shape.width * (2 * shape.width + self.spec.visual_width)
        image = parts * ((shape.depth - 1) * (block + attention * parts) + last_layer_and_projector)
        return images * image + tokens * shape.depth * (block + attention * (parts + tokens / max(1, sentences)))

    def new_marks(self, marks: LocationTokens | None) -> None:
        """Give the vocabulary these tokens for times or places, in place of any that it has."""
        self.spec = replace(self.spec, marks=marks)
        self.marker = Marker(marks, self.spec.stack.width) if marks else None
        self.timeline = Timeline(self.spec) if marks and marks.axes == SPAN else None

    def as_timeline(self, windows: VisualFeatures, lengths: Sequence[int]) -> VisualFeatures:
        assert self.timeline is not None
        inside = torch.tensor(lengths).to(windows.features.device, non_blocking=True)
        return self.timeline(windows, inside, self.projector.centre)

    def new_answer_head(self, log_priors: Sequence[float]) -> None:
        self.spec = replace(self.spec, answers=len(log_priors))
        self.answer_head = _answer_head(self.spec.stack.width, len(log_priors)) if log_priors else None
        if self.answer_head:
            self.answer_head[-1].bias = nn.Parameter(torch.tensor(log_priors))

    def answer_logits(self, visual: VisualFeatures, text: PackedText) -> Tensor:
        """fp32 [targets, answers], from the mean of each question's tokens, which learns far sooner than the first."""
        assert self.answer_head is not None
        return self.answer_head(_sentence_means(self.stack.read_text(text, self._prefix(visual)), text)).float()

    def keep_embedder(self, wanted: bool) -> None:
        self.spec = replace(self.spec, embeds=wanted)
        self.embedder = (self.embedder or Embedder(self.spec)) if wanted else None

    def embed_images(self, visual: VisualFeatures) -> Tensor:
        """fp32 [images, width], of length 1."""
        assert self.embedder is not None
        return self.embedder.images(visual._replace(features=visual.features - self.projector.centre))

    def embed_texts(self, text: PackedText) -> Tensor:
        """The same for the sentence of each target. They are read in both directions, and with no image."""
        assert self.embedder is not None
        text = text._replace(bidirectional=torch.ones_like(text.bidirectional))
        return self.embedder.texts(
            _sentence_means(self.stack.read_text(text, self.stack.no_image(len(text.rows))), text)
        )

    def recompute_activations(self) -> None:
        super().recompute_activations()
        self.stack.recompute = True

    def compile_blocks(self, backend: str = "inductor") -> None:
        super().compile_blocks(backend)
        for layer in self.stack.layers:
            layer.read_image = torch.compile(layer.read_image, backend=backend)
            layer.read_text = torch.compile(layer.read_text, backend=backend, dynamic=True)


def _sentence_means(hidden: Tensor, text: PackedText) -> Tensor:
    """[packed, width] gives [targets, width]: for each target, the mean over its sentence."""
    rows = text.in_rows(hidden)
    together = (text.sequence_ids[:, :, None] == text.sequence_ids[:, None, :]).to(rows.dtype)
    means = together / together.sum(dim=2, keepdim=True) @ rows
    return text.at_targets(means)


def _answer_head(width: int, answers: int) -> nn.Sequential:
    return nn.Sequential(Linear(width, 2 * width), nn.GELU(), nn.LayerNorm(2 * width), Linear(2 * width, answers))
