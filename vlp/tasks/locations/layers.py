"""The layers that embed and predict location tokens.

Pix2Seq and Vid2Seq learn a free vector for each value, which takes millions of examples. Here a token is a line across
the picture or the clip, and its vector is computed from where that line is and what lies on each side of it. So
neighbouring values are alike from the start, and an edge can be chosen for what it borders, as in a pointer network.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, pad

from vlp.data.media.tensors import VisualFeatures
from vlp.tasks.locations.tokens import LocationTokens, TaskToken

FOURIER_WIDTH = 32
_CONTRAST_GAIN = 3.0  # An object fills only a small part of its row or column, so its contrast is scaled up.
_GATE_BIAS = -3.0  # Locations start out rare, so that the text tokens are about as likely as they were.


class LocationEmbedding(nn.Module):
    """Computes, for each image, every location token's embedding and the key by which it is predicted."""

    def __init__(self, tokens: LocationTokens, width: int) -> None:
        super().__init__()
        self.tokens, self.width = tokens, width
        self.task_tokens = nn.Parameter(0.3 * torch.randn(len(TaskToken), width))
        self.edges = nn.Parameter(0.3 * torch.randn(len(tokens.axes), width))
        self.where = nn.ModuleDict({axis: nn.Linear(FOURIER_WIDTH, 2 * width) for axis in dict.fromkeys(tokens.axes)})
        self.sides = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, 2 * width))

    def forward(self, visual_tokens: Tensor, visual: VisualFeatures) -> Tensor:
        """Return [images, task and location tokens, 2 × width]: each token's embedding, and then its key."""
        lines = torch.linspace(0, 1, self.tokens.bins + 1, device=visual_tokens.device)
        encoded_lines = fourier_features(lines).to(visual_tokens.dtype)
        sides = {axis: _means_on_each_side(visual_tokens, visual, axis, lines) for axis in self.where}
        of_axis = {axis: where(encoded_lines) + self.sides(sides[axis]) for axis, where in self.where.items()}
        rows = [pad(self.task_tokens, (0, self.width)).expand(len(visual_tokens), -1, -1)]
        for edge, axis in enumerate(self.tokens.axes):
            # A key also holds what is inside the edge less what is outside, so that a phrase finds its object at once.
            before, after = sides[axis].chunk(2, dim=2)
            inwards = -1 if self.tokens.is_far(edge) else 1
            contrast = (0 if axis == "t" else inwards * _CONTRAST_GAIN) * (after - before)
            rows.append(of_axis[axis] + torch.cat([self.edges[edge].expand_as(after), contrast], dim=2))
        return torch.cat(rows, dim=1)


class LocationPredictor(nn.Module):
    """A gate chooses between a text token and a location token. The edges come in a fixed order."""

    def __init__(self, tokens: LocationTokens, width: int) -> None:
        super().__init__()
        self.tokens = tokens
        # The outputs are a query, a score for each offset, and the gate.
        self.output_widths = [width, 2 * tokens.bins + 1, 1]
        self.outputs = nn.Linear(width, sum(self.output_widths))

    def forward(self, hidden: Tensor, last_tokens: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        """Return fp32 log-probabilities after each of the [images, n] `last_tokens`.

        The first result is that of any text token, [images, n], and the second that of each row of `table`.
        """
        bins, edges, width = self.tokens.bins, len(self.tokens.axes), hidden.shape[2]
        query, by_offset, gate = self.outputs(hidden).split(self.output_widths, dim=2)
        next_edge, origin = self._next_edge(last_tokens)
        keys = table[:, len(TaskToken) :, width:].to(query.dtype)
        logits = ((query * width**-0.5) @ keys.mT).unflatten(2, (edges, -1)).float()
        offsets = torch.arange(bins + 1, device=hidden.device) - origin[..., None]
        logits = logits + by_offset.gather(2, offsets + bins)[:, :, None]
        gate = gate.float() + _GATE_BIAS
        log_probs = logits.log_softmax(dim=3) + logsigmoid(gate)[..., None]
        out_of_turn = next_edge[..., None] != torch.arange(edges, device=hidden.device)
        of_locations = log_probs.masked_fill(out_of_turn[..., None], -math.inf).flatten(2)
        return logsigmoid(-gate)[..., 0], pad(of_locations, (len(TaskToken), 0), value=-math.inf)

    def _next_edge(self, last_tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return which edge comes next, and the value that it is measured from: the last one, if on the same axis."""
        axes, values = self.tokens.axes, self.tokens.bins + 1
        among_edges = last_tokens - self.tokens.edge(0).start
        last_edge = torch.where(among_edges >= 0, among_edges // values, -1)
        same_axis = torch.zeros_like(last_tokens, dtype=torch.bool)
        for edge, axis in enumerate(axes):
            if axis == axes[(edge + 1) % len(axes)]:
                same_axis |= last_edge == edge
        return (last_edge + 1) % len(axes), among_edges % values * same_axis


class PhraseEmbedding(nn.Module):
    """Gives each token of a phrase, and of the box after it, the sum of that phrase's embeddings so far.

    Left to attention, learning which words a box belongs to would take longer than all the rest.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))

    def forward(self, vectors: Tensor, is_text: Tensor, positions: Tensor, queries: int) -> Tensor:
        """Take token embeddings [rows, length, width], and return what is added to the last `queries` of each row."""
        begins_run = (positions == 0) | (is_text & ~is_text.roll(1, dims=1))
        run = begins_run.cumsum(dim=1)
        place = torch.arange(is_text.shape[1], device=is_text.device)
        same_run = run[:, -queries:, None] == run[:, None]
        members = same_run & (place <= place[-queries:, None]) & is_text[:, None]
        is_the_caption = (members & (positions == 0)[:, None]).any(dim=2, keepdim=True)
        return self.layers(members.to(vectors.dtype) @ vectors) * ~is_the_caption


def fourier_features(values: Tensor) -> Tensor:
    """Turn [...] from 0 to 1 into [..., FOURIER_WIDTH]."""
    angles = values[..., None] * math.pi * torch.arange(1, FOURIER_WIDTH // 2 + 1, device=values.device)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def _means_on_each_side(visual_tokens: Tensor, visual: VisualFeatures, axis: str, lines: Tensor) -> Tensor:
    """Return [images, lines, 2 × width]: the mean visual token just before each line, and just after it."""
    if axis == "t":
        middles = torch.full_like(visual.boxes[..., 0], 0.5) if visual.times is None else visual.times
        sizes = 2 * middles[:, :1].expand_as(middles)
        counted = visual.shown
    else:
        low, high = visual.boxes[..., "xy".index(axis) :: 2].unbind(2)
        middles, sizes = (low + high) / 2, (high - low).clamp(min=1e-3)
        counted = visual.shown & ~visual.whole
    offsets = (middles[:, None] - lines[:, None]) / sizes[:, None]
    distances = torch.stack([offsets + 0.5, offsets - 0.5], dim=2).abs()
    weights = (1 - distances).clamp(min=0) * counted[:, None, None]
    weights = weights / weights.sum(dim=3, keepdim=True).clamp(min=1)
    return (weights.flatten(1, 2).to(visual_tokens.dtype) @ visual_tokens).unflatten(1, (-1, 2)).flatten(2)
