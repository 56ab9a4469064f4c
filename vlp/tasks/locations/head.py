"""Reading and writing the tokens for times and places."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, pad

from vlp.tasks.locations.tokens import TaskToken, LocationTokens
from vlp.data.media.tensors import VisualFeatures
from vlp.models.linear import Linear

WAVES = 32
_CONTRAST = 3.0  # a thing is a small part of its row or column
_RARE = -3.0  # the log-odds of a mark at the start, so that a model's words are as likely as they were


class Marker(nn.Module):
    """A mark is a line across the picture or the clip. Its embedding is made of where it is and what lies on each side.

    Pix2Seq and Vid2Seq learn a free vector for each value, which takes millions of examples. Here neighbouring values
    are alike from the start, and a mark can be chosen for what it borders, as in a pointer network.
    """

    def __init__(self, marks: LocationTokens, width: int) -> None:
        super().__init__()
        self.marks, self.width = marks, width
        self.cues = nn.Parameter(0.3 * torch.randn(len(TaskToken), width))
        self.edges = nn.Parameter(0.3 * torch.randn(len(marks.axes), width))
        self.where = nn.ModuleDict({axis: Linear(WAVES, 2 * width) for axis in dict.fromkeys(marks.axes)})
        self.sides = nn.Sequential(Linear(2 * width, width), nn.GELU(), Linear(width, 2 * width))
        self.ask = Linear(width, width + 2 * marks.bins + 2)  # a query, a score for each offset, and the odds of a mark
        self.phrase = nn.Sequential(nn.LayerNorm(width), Linear(width, width)) if "x" in marks.axes else None

    def table(self, parts: Tensor, visual: VisualFeatures) -> Tensor:
        """[images, marks, 2 × width]: each token as it is read, and the key by which it is written."""
        lines = torch.linspace(0, 1, self.marks.bins + 1, device=parts.device)
        sides = {axis: _on_each_side(parts, visual, axis, lines) for axis in self.where}
        shared = {
            axis: where(waves(lines).to(parts.dtype)) + self.sides(sides[axis]) for axis, where in self.where.items()
        }
        rows = [pad(self.cues, (0, self.width)).expand(len(parts), -1, -1)]
        for number, axis in enumerate(self.marks.axes):
            # An edge's key also holds what is inside it less what is outside, so a phrase finds its thing at once.
            before, after = sides[axis].chunk(2, dim=2)
            inwards = 0 if axis == "t" else -_CONTRAST if self.marks.is_far(number) else _CONTRAST
            rows.append(
                shared[axis] + torch.cat([self.edges[number].expand_as(after), inwards * (after - before)], dim=2)
            )
        return torch.cat(rows, dim=1)

    def forward(self, hidden: Tensor, tokens: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        """After each of [images, n] `tokens`, the fp32 log-probability of any word, and those of all the marks."""
        bins, count = self.marks.bins, len(self.marks.axes)
        query, by_offset, odds = self.ask(hidden).split([self.width, 2 * bins + 1, 1], dim=2)
        following, origin = self._following(tokens)
        values = torch.arange(bins + 1, device=tokens.device)
        by_key = (query * self.width**-0.5) @ table[:, len(TaskToken) :, self.width :].mT.to(query.dtype)
        logits = by_key.unflatten(2, (count, -1)).float()
        logits = logits + by_offset.gather(2, values - origin[..., None] + bins)[:, :, None]
        odds = odds.float() + _RARE
        log_probs = logits.log_softmax(dim=3) + logsigmoid(odds)[..., None]
        out_of_turn = following[..., None] != torch.arange(count, device=tokens.device)
        of_marks = log_probs.masked_fill(out_of_turn[..., None], -math.inf).flatten(2)
        return logsigmoid(-odds)[..., 0], pad(of_marks, (len(TaskToken), 0), value=-math.inf)

    def phrases(self, tokens: Tensor, positions: Tensor, words: nn.Embedding, last: int = 0) -> Tensor:
        """[rows, n, width] to add to each token of a phrase and its box: the mean of the phrase's words so far.

        With `last`, only for that many. Left to attention, learning which words a box belongs to takes longer
        than all the rest.
        """
        assert self.phrase is not None
        is_word = tokens < self.marks.first
        begins = (positions == 0) | (is_word & ~is_word.roll(1, dims=1))
        run, place = begins.cumsum(dim=1), torch.arange(tokens.shape[1], device=tokens.device)
        members = (run[:, -last:, None] == run[:, None]) & (place <= place[-last:, None]) & is_word[:, None]
        is_phrase = ~(members & (positions == 0)[:, None]).any(dim=2, keepdim=True)  # and not the caption itself
        vectors = words(tokens * is_word)
        return self.phrase(members.to(vectors.dtype) @ vectors) * is_phrase

    def _following(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Which edge comes next, and the value that it is measured from: a start's end, or a left edge's right one."""
        axes, among_edges = self.marks.axes, tokens - self.marks.edge(0).start
        edge = torch.where(among_edges >= 0, among_edges // (self.marks.bins + 1), -1)
        same_axis = torch.zeros_like(tokens, dtype=torch.bool)
        for number, axis in enumerate(axes):
            same_axis |= (edge == number) & (axis == axes[(number + 1) % len(axes)])
        return (edge + 1) % len(axes), among_edges % (self.marks.bins + 1) * same_axis


def waves(shares: Tensor) -> Tensor:
    """[...] from 0 to 1 gives [..., WAVES]."""
    angles = shares[..., None] * math.pi * torch.arange(1, WAVES // 2 + 1, device=shares.device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def _on_each_side(parts: Tensor, visual: VisualFeatures, axis: str, lines: Tensor) -> Tensor:
    """[images, lines, 2 × width]: the mean of the parts just before each line, and of those just after it."""
    if axis == "t":
        middles = torch.full_like(visual.boxes[..., 0], 0.5) if visual.times is None else visual.times
        sizes, counted = 2 * middles[:, :1].expand_as(middles), visual.shown
    else:
        low, high = visual.boxes[..., "xy".index(axis) :: 2].unbind(2)
        middles, sizes, counted = (low + high) / 2, (high - low).clamp(min=1e-3), visual.shown & ~visual.whole
    offsets = (middles[:, None] - lines[:, None]) / sizes[:, None]
    weights = (1 - torch.stack([offsets + 0.5, offsets - 0.5], dim=2).abs()).clamp(min=0) * counted[:, None, None]
    weights = weights / weights.sum(dim=3, keepdim=True).clamp(min=1)
    return (weights.flatten(1, 2).to(parts.dtype) @ parts).unflatten(1, (-1, 2)).flatten(2)
