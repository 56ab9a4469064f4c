"""The unified encoder-decoder."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from vlp.data.batch import Text
from vlp.data.visual import Inputs, Pixels, Visual
from vlp.models.cache import Cache, Prefix
from vlp.models.captioner import Captioner, State
from vlp.models.config import Blueprint
from vlp.models.embedder import Embedder
from vlp.models.head import WordHead
from vlp.models.linear import Linear
from vlp.models.projector import Projector
from vlp.models.stack import Stack
from vlp.models.tower import Tower


class Unified(Captioner):
    """Unified VLP (Zhou et al. 2020): one stack whose mask decides whether it encodes or decodes.

    It departs from the paper in three ways. A tower trained end to end replaces the detector. Left-to-right prediction
    replaces masked seq2seq, so every token is trained. And the image never sees the text.
    """

    def __init__(self, blueprint: Blueprint, backbone: nn.Module | None) -> None:
        super().__init__()
        self.blueprint = blueprint
        config, shape = blueprint.config, blueprint.stack
        self.projector = Projector(blueprint)
        self.stack = Stack(shape, config.dropout)
        self.head = WordHead(blueprint)
        self.answer_head = _answer_head(shape.width, blueprint.answers) if blueprint.answers else None
        self.embedder = Embedder(blueprint) if blueprint.embeds else None
        self.tower = Tower(backbone, blueprint.tower, config) if backbone and blueprint.tower else None

    def see(self, inputs: Inputs) -> Visual:
        if isinstance(inputs, Pixels):
            assert self.tower is not None
            return self.tower(inputs)
        return inputs

    def forward(self, visual: Visual, text: Text, smoothing: float = 0.0) -> Tensor:
        return self.head.losses(self.read(visual, text), self.stack.words.weight, text.targets, smoothing)

    def read(self, visual: Visual, text: Text) -> Tensor:
        """The stack's output where something is asked: [targets, width]."""
        return self.stack.read_text(text, self._prefix(visual)).index_select(0, text.asked)

    def start(self, visual: Visual, beams: int) -> State:
        return Cache(self._prefix(visual), beams)

    def step(self, state: State, tokens: Tensor) -> Tensor:
        return self.head.logits(self.stack.read_next(tokens, cast(Cache, state)), self.stack.words.weight)

    def _prefix(self, visual: Visual) -> Prefix:
        parts, summary = self.projector(visual)
        return self.stack.read_image(parts, summary, visual.valid)

    def limit_words(self, words: Iterable[int] | None) -> None:
        """Write only these tokens from now on, or with None any."""
        self.head.words = None if words is None else torch.tensor(sorted(words))
        self.blueprint = replace(self.blueprint, limited_words=0 if self.head.words is None else len(self.head.words))

    def new_answer_head(self, log_priors: Sequence[float]) -> None:
        self.blueprint = replace(self.blueprint, answers=len(log_priors))
        self.answer_head = _answer_head(self.blueprint.stack.width, len(log_priors)) if log_priors else None
        if self.answer_head:
            self.answer_head[-1].bias = nn.Parameter(torch.tensor(log_priors))

    def answer_logits(self, visual: Visual, text: Text) -> Tensor:
        """fp32 [targets, answers], from the mean of each question's tokens, which learns far sooner than the first."""
        assert self.answer_head is not None
        return self.answer_head(_sentence_means(self.stack.read_text(text, self._prefix(visual)), text)).float()

    def keep_embedder(self, wanted: bool) -> None:
        """Training without it would leave it behind the rest of the model."""
        self.blueprint = replace(self.blueprint, embeds=wanted)
        self.embedder = (self.embedder or Embedder(self.blueprint)) if wanted else None

    def embed_images(self, visual: Visual) -> Tensor:
        """fp32 [images, width], of length 1."""
        assert self.embedder is not None
        return self.embedder.images(visual._replace(features=visual.features - self.projector.centre))

    def embed_texts(self, text: Text) -> Tensor:
        """The same for the sentence of each target. They are read in both directions, and with no image."""
        assert self.embedder is not None
        text = text._replace(bidirectional=torch.ones_like(text.bidirectional))
        return self.embedder.texts(
            _sentence_means(self.stack.read_text(text, self.stack.no_image(len(text.rows))), text)
        )

    def recompute_activations(self) -> None:
        """Keep only each block's input for the backward pass: a third more arithmetic, and far less memory."""
        self.stack.recompute = True
        if self.tower and not self.tower.frozen:
            self.tower.backbone.set_grad_checkpointing()

    def compile_blocks(self, backend: str = "inductor") -> None:
        """Blocks share their compiled code, so this takes seconds where compiling the whole model takes minutes."""
        for layer in self.stack.layers:
            layer.read_image = torch.compile(layer.read_image, backend=backend)
            layer.read_text = torch.compile(layer.read_text, backend=backend, dynamic=True)
        for block in getattr(self.tower.backbone, "blocks", ()) if self.tower else ():
            block.compile(backend=backend)


def _sentence_means(hidden: Tensor, text: Text) -> Tensor:
    """[packed, width] gives [targets, width]: for each target, the mean over its sentence."""
    rows = hidden.index_select(0, text.rows.flatten()).unflatten(0, text.rows.shape)
    together = (text.sentence[:, :, None] == text.sentence[:, None, :]).to(rows.dtype)
    means = together / together.sum(dim=2, keepdim=True) @ rows
    return means.flatten(0, 1).index_select(0, text.places[text.asked])


def _answer_head(width: int, answers: int) -> nn.Sequential:
    return nn.Sequential(Linear(width, 2 * width), nn.GELU(), nn.LayerNorm(2 * width), Linear(2 * width, answers))
