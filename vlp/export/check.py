"""Checking that an export computes what its model does, before a user is given it."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from vlp.data.media.tensors import Inputs, Pixels, VisualFeatures, even_times
from vlp.errors import UserError
from vlp.pretrained import Model

log = logging.getLogger(__name__)

TOLERANCE = 5e-3  # Rounding in fp32 moves a log-probability by less than this, and a lost weight by far more.
_STEPS = 3


class Reference(NamedTuple):
    """The first steps of the model's own greedy search on one input."""

    tokens: list[int]  # The model read these after its start token.
    log_probs: Tensor  # [tokens + 1, vocabulary], over the tokens that it may write


def noise(model: Model, frames: int = 1, batch: int = 1) -> Inputs:
    """Return random images, clips or stored features of the kind that the model takes."""
    spec, generator = model.network.spec, torch.Generator().manual_seed(0)
    if spec.vision_encoder:
        size = spec.architecture.image_size
        values = torch.randint(256, (batch, frames, size, size, 3), dtype=torch.uint8, generator=generator)
        template = clip_template(model) if frames > 1 else None
        return Pixels(values, template=torch.tensor([template] * batch) if template else None)
    rows = 5
    corners = torch.rand(batch, rows, 2, generator=generator) / 2
    boxes = torch.cat([corners, corners + 0.5], dim=2)
    boxes[:, 0] = torch.tensor([0.0, 0.0, 1.0, 1.0])  # Only a row that stands for the whole picture joins the summary.
    times = torch.tensor(even_times(rows)).repeat(batch, 1) if frames > 1 else None
    return VisualFeatures(torch.randn(batch, rows, spec.feature_width, generator=generator), boxes, times)


def clip_template(model: Model) -> list[int] | None:
    """Return the tokens around a clip's visual tokens, with their slots, if they are the same for every clip."""
    encoder, frames = model.network.vision_encoder, model.network.spec.architecture.frames
    if not model.chat or model.chat.spec.timestamps or not encoder or frames == 1:
        return None
    return model.chat.clip(encoder.visual_tokens(frames), seconds=[0.0] * frames, duration=0.0)


def never_written(model: Model) -> list[int]:
    """Return the tokens that our search never emits: special ones, and those outside a limited LM head."""
    size, allowed = model.network.vocabulary_size, model.network.lm_head.allowed_tokens
    outside_the_head = set() if allowed is None else set(range(size)) - set(allowed.tolist())
    return sorted(outside_the_head.union(model.tokenizer.unwritable(size)))


@torch.no_grad()
def reference(model: Model, inputs: Inputs) -> Reference:
    """Take a few greedy steps, through the same calls that `vlp caption` makes."""
    captioner = model.network.captioner()
    state, logits = captioner.prefill(model.see(inputs), [[[model.tokenizer.specials.start]]])
    tokens, steps = [], [_writable_log_probs(model, logits[0, 0])]
    for _ in range(_STEPS - 1):
        tokens.append(int(steps[-1].argmax()))
        steps.append(_writable_log_probs(model, captioner.decode_step(state, torch.tensor([tokens[-1:]]))[0, 0]))
    return Reference(tokens, torch.stack(steps))


def require_agreement(model: Model, expected: Reference, logits: Tensor, runtime: str) -> None:
    """Raise unless the export's `logits`, [steps, vocabulary], give the model's own log-probabilities."""
    writable = expected.log_probs.isfinite()
    gap = float((_writable_log_probs(model, logits) - expected.log_probs)[writable].abs().max())
    if not gap <= TOLERANCE:
        raise UserError(f"in {runtime} this model's log-probabilities are off by {gap:.2g}, so nothing was written")
    log.info("In %s, the log-probabilities equal vlp's to within %.0e", runtime, gap)


def _writable_log_probs(model: Model, logits: Tensor) -> Tensor:
    text_logits = logits[..., : model.network.vocabulary_size]  # A head may add location tokens after these.
    return text_logits.index_fill(-1, torch.tensor(never_written(model), dtype=torch.long), -torch.inf).log_softmax(-1)
