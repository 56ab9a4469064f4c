"""A training step against `transformers`' GIT: the same weights, pairs, precision, dropout, optimiser and compiling."""

from collections.abc import Callable

import numpy as np
import torch
from measure import DEVICE, ON_GPU, Job, compare, options, peak_flops, peak_megabytes, race
from peer import END, START, changed, git_and_ours, pixels
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from vlp.data.batch import Batch, pack
from vlp.data.media.tensors import Pixels
from vlp.data.text.sequences import causal_sequence
from vlp.kernels import compile_blocks
from vlp.objectives.language_modelling import LanguageModelling
from vlp.pretrained import Model

Captions = list[list[list[int]]]


def captions(images: int, each: int, spread: float) -> Captions:
    """Return random captions with a median of twelve tokens. Captions from the web have the largest `spread`."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(12), spread, (images, each)).clip(3, 39).astype(int)
    return [[[*random.integers(1000, 30000, length).tolist(), END] for length in row] for row in lengths]


def step(module: nn.Module, loss: Callable[[], Tensor], precision: str) -> Job:
    optimizer = torch.optim.AdamW(module.train().parameters(), 1e-5, fused=True)

    def run() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=precision == "bf16"):
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run


def peer_step(git: nn.Module, images: Tensor, texts: Captions, precision: str) -> Job:
    """Return GIT's step. It reads an image once for each of its captions, which are padded only to the longest."""
    tokens = pad_sequence([torch.tensor([START, *text]) for row in texts for text in row], batch_first=True).to(DEVICE)
    inputs = {"attention_mask": (tokens > 0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}
    images = images.repeat_interleave(len(texts[0]), dim=0)
    for block in (*git.git.encoder.layer, *git.git.image_encoder.vision_model.encoder.layers) if ON_GPU else ():
        block.compile()
    return step(git, lambda: git(tokens, pixel_values=images, **inputs).loss, precision)


def our_step(model: Model, inputs: Pixels, texts: Captions, precision: str) -> tuple[Job, float]:
    """Return our step, and its useful arithmetic."""
    count, tokens = len(texts), sum(len(text) for row in texts for text in row)
    text = pack([[causal_sequence(START, text) for text in row] for row in texts])
    pairs = count * len(texts[0])
    batch = Batch(inputs, text, [0] * count, [], [], range(count), [], pairs, tokens, targets=tokens).to(DEVICE)
    if ON_GPU:
        compile_blocks(model.network)
    objective = LanguageModelling(model.network)
    return step(objective, lambda: objective(batch)["loss"] / tokens, precision), objective.flops(batch)


def pretraining(precision: str, rounds: int) -> None:
    count = 128 if ON_GPU else 16 if precision == "bf16" else 8
    (git, model), (raw, floats), texts = git_and_ours(depth=12), pixels(count), captions(count, 1, spread=0.4)
    kept = torch.rand(count, 49, device=DEVICE).argsort()[:, :24].sort().values
    default, less = our_step(changed(model, pool=2), Pixels(raw, kept), texts, precision)
    same, flops = our_step(model, Pixels(raw), texts, precision)
    jobs = {"peer": peer_step(git, floats, texts, precision), "same": same, "default": default}
    times, peak = race(jobs, rounds), peak_flops(precision)
    compare("pretraining step, the same work (pairs)", count, times["same"], times["peer"], flops / peak)
    compare(
        "pretraining step, dropping and pooling patches: less work", count, times["default"], times["peer"], less / peak
    )
    print("peak MB of a step:", {name: round(peak_megabytes(job)) for name, job in jobs.items()})


def finetuning(precision: str, rounds: int) -> None:
    count = 32 if ON_GPU else 6
    (git, model), (raw, floats), texts = git_and_ours(), pixels(count), captions(count, 5, spread=0.2)
    ours, flops = our_step(model, Pixels(raw), texts, precision)
    times = race({"peer": peer_step(git, floats, texts, precision), "ours": ours}, rounds)
    compare(
        "finetuning step, five captions an image",
        5 * count,
        times["ours"],
        times["peer"],
        flops / peak_flops(precision),
    )


def video(precision: str, rounds: int) -> None:
    count = 4 if ON_GPU else 1
    (git, model), (raw, floats), texts = git_and_ours(frames=6), pixels(count, 6), captions(count, 5, spread=0.3)
    ours, flops = our_step(changed(model, clip_pool=2), Pixels(raw), texts, precision)
    times = race({"peer": peer_step(git, floats, texts, precision), "ours": ours}, rounds)
    compare(
        "the same on clips of six frames, pooled",
        5 * count,
        times["ours"],
        times["peer"],
        flops / peak_flops(precision),
    )


if __name__ == "__main__":
    CASES = {"pretraining": pretraining, "finetuning": finetuning, "video": video}
    chosen = options(__doc__, list(CASES))
    for case in chosen.cases:
        CASES[case](chosen.precision, chosen.rounds)
