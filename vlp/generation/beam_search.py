"""The search loop.

Each image has groups that are searched apart: one for a caption, one for each sample, or one for each question. Each
group has beams. Greedy search is one beam; sampling is one beam that is left a single word at each step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlp.data.media.tensors import VisualFeatures
from vlp.models.captioner import Captioner
from vlp.generation import sampling as rules
from vlp.generation.constraints import Constraints
from vlp.generation.config import Decoding


class Vocabulary(NamedTuple):
    start: int
    end: int
    unwritable: list[int]


class Hypothesis(NamedTuple):
    tokens: list[int]  # without the prompt and the end token
    ended: bool  # or else it ran into the length limit
    log_prob: float

    @property
    def confidence(self) -> float:
        """The geometric mean of its tokens' probabilities."""
        return math.exp(self.log_prob / (len(self.tokens) + self.ended))


@torch.no_grad()
def search(
    model: Captioner,
    visual: VisualFeatures,
    vocabulary: Vocabulary,
    decoding: Decoding,
    prompts: Sequence[Sequence[Sequence[int]]] | None = None,
    seeds: Sequence[int] | None = None,
    constraints: Constraints | None = None,
    positions: float = math.inf,
) -> list[list[list[Hypothesis]]]:
    """For each image and each of its groups, the best sentences, best first.

    `prompts` has, for each image, the tokens that each of its groups begins with; by default there is one group with
    none. Sampling draws from `seeds`, one for each image, so that no result depends on the rest of the batch.
    A sentence is also cut off where it and its prompt fill the model's `positions`.
    """
    prompts = prompts or [[[]]] * len(visual.features)
    if constraints:
        decoding = constraints.widened(decoding)
    beams = _Beams.begin(prompts, seeds, decoding, visual.features.device)
    images, groups, width = beams.log_probs.shape
    state = model.start(visual, groups * width)
    unwritable = torch.tensor(vocabulary.unwritable, dtype=torch.long, device=beams.prompts.device)
    results: list[list[list[Hypothesis]]] = [[] for _ in range(images)]
    last = torch.full_like(beams.log_probs, vocabulary.start, dtype=torch.long)
    while len(beams.image):
        log_probs = model.step(state, last.flatten(1)).log_softmax(dim=-1, dtype=torch.float32)
        log_probs = log_probs.index_fill_(-1, unwritable, -math.inf).unflatten(1, (groups, width))
        beams.constrain(log_probs, vocabulary.end, decoding)
        candidates = beams.candidates(log_probs, decoding, constraints)
        parents = beams.advance(*candidates, vocabulary.end, decoding, positions)
        state.reorder((parents + width * torch.arange(groups, device=parents.device)[:, None]).flatten(1))
        over = beams.log_probs.isinf().flatten(1).all(dim=1)
        if 8 * int(over.sum()) >= len(over):  # dropping finished images copies the rest, so it waits for a few
            for row in over.nonzero()[:, 0].tolist():
                image = int(beams.image[row])
                results[image] = [beams.best(row, group, vocabulary.end) for group in range(len(prompts[image]))]
            beams = beams.only(~over)
            state.keep((~over).nonzero()[:, 0])
        last = beams.tokens[..., -1]
    return results


@dataclass
class _Beams:
    """Shapes begin with [images, groups]. A beam whose log-probability is -inf is not in use."""

    image: Tensor  # [images], by number in the batch
    prompts: Tensor  # [..., steps], padded with -1
    uniform: Tensor  # [..., steps]
    tokens: Tensor  # [..., beams, length so far]
    log_probs: Tensor  # [..., beams]
    done_tokens: Tensor  # [..., beams, steps], padded with -1
    done_log_probs: Tensor  # [..., beams]
    done_scores: Tensor  # [..., beams], best first

    @classmethod
    def begin(
        cls,
        prompts: Sequence[Sequence[Sequence[int]]],
        seeds: Sequence[int] | None,
        decoding: Decoding,
        device: torch.device,
    ) -> "_Beams":
        shape = (len(prompts), max(len(groups) for groups in prompts), 1 if decoding.sample else decoding.beam_size)
        steps = decoding.max_length + max(len(prompt) for groups in prompts for prompt in groups)
        padded, uniform = np.full((*shape[:2], steps), -1), np.zeros((*shape[:2], steps), dtype=np.float32)
        log_probs = torch.full(shape, -math.inf)
        for image, groups in enumerate(prompts):
            log_probs[image, : len(groups), 0] = 0
            for group, prompt in enumerate(groups):
                padded[image, group, : len(prompt)] = prompt
                if seeds is not None:
                    uniform[image, group] = np.random.default_rng((seeds[image], group)).random(steps, np.float32)
        nothing = torch.full(shape, -math.inf)
        tokens, done_tokens = torch.zeros((*shape, 0), dtype=torch.long), torch.full((*shape, steps), -1)
        parts = (np.arange(len(prompts)), padded, uniform, tokens, log_probs, done_tokens, nothing, nothing)
        return cls(*(torch.as_tensor(part).to(device) for part in parts))

    @property
    def written(self) -> Tensor:
        """[..., 1]: how many tokens follow the prompt; negative while it is being read."""
        return self.tokens.shape[-1] - (self.prompts >= 0).sum(dim=-1, keepdim=True)

    def constrain(self, log_probs: Tensor, end: int, decoding: Decoding) -> None:
        step = self.tokens.shape[-1]
        log_probs[..., end].masked_fill_(self.written < decoding.min_length, -math.inf)
        rules.forbid_repeats(log_probs, self.tokens, decoding.no_repeat_ngram)
        if decoding.sample:
            rules.draw(log_probs, self.uniform[:, :, None, step : step + 1], decoding)
        if (prompted := self.prompts[..., step] >= 0).any():
            words = torch.arange(log_probs.shape[-1], device=log_probs.device)
            log_probs[prompted] = torch.where(words == self.prompts[prompted][:, step, None, None], 0.0, -math.inf)

    def candidates(
        self, log_probs: Tensor, decoding: Decoding, constraints: Constraints | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The total log-probability, parent and next word of each candidate: [..., 2 × beams]."""
        width, words = log_probs.shape[-2:]
        if constraints:
            return constraints.choose(log_probs, self.log_probs, self.tokens, self.written, decoding.max_length)
        # At most `width` candidates end here, so twice as many always leave enough to go on with.
        best, tokens = rules.likeliest(log_probs, each := min(2 * width, words))
        totals, picks = (best + self.log_probs[..., None]).flatten(-2).topk(min(2 * width, width * each))
        return totals, picks // each, tokens.flatten(-2).gather(-1, picks)

    def advance(
        self, totals: Tensor, parents: Tensor, word: Tensor, end: int, decoding: Decoding, positions: float
    ) -> Tensor:
        """Add a word to every beam, set aside the sentences that are complete, and return each beam's parent."""
        width, length = self.log_probs.shape[-1], self.written + 1
        tokens = torch.cat([self.tokens.take_along_dim(parents[..., None], dim=-2), word[..., None]], dim=-1)
        complete = ((word == end) & (length > 0)) | (length >= decoding.max_length) | (tokens.shape[-1] >= positions)
        divisor = length.clamp(min=1) ** float(decoding.length_penalty)
        finished = totals.masked_fill(~complete, -math.inf)[..., :width]
        self._set_aside(tokens[..., :width, :], finished, finished / divisor)

        self.log_probs, going = totals.masked_fill(complete, -math.inf).topk(width)
        self.tokens = tokens.take_along_dim(going[..., None], dim=-2)
        # A group stops once its best unfinished beam scores no better than all that it has set aside.
        self.log_probs.masked_fill_(self.log_probs[..., :1] / divisor <= self.done_scores[..., -1:], -math.inf)
        return parents.gather(-1, going)

    def _set_aside(self, tokens: Tensor, log_probs: Tensor, scores: Tensor) -> None:
        padded = torch.nn.functional.pad(tokens, (0, self.done_tokens.shape[-1] - tokens.shape[-1]), value=-1)
        self.done_scores, kept = torch.cat([self.done_scores, scores], dim=-1).topk(scores.shape[-1])
        self.done_log_probs = torch.cat([self.done_log_probs, log_probs], dim=-1).gather(-1, kept)
        self.done_tokens = torch.cat([self.done_tokens, padded], dim=-2).take_along_dim(kept[..., None], dim=-2)

    def best(self, row: int, group: int, end: int) -> list[Hypothesis]:
        prompt = int((self.prompts[row, group] >= 0).sum())
        found = []
        for padded, log_prob in zip(
            self.done_tokens[row, group].tolist(), self.done_log_probs[row, group].tolist(), strict=True
        ):
            if log_prob > -math.inf:
                tokens = [token for token in padded[prompt:] if token >= 0]
                ended = tokens[-1] == end
                found.append(Hypothesis(tokens[: len(tokens) - ended], ended, log_prob))
        return found

    def only(self, rows: Tensor) -> "_Beams":
        return _Beams(*(getattr(self, entry.name)[rows] for entry in fields(self)))
