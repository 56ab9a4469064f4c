"""Captioning against `transformers`' GIT on the same weights, precision and length; and answering many questions."""

from functools import partial

import torch
from measure import DEVICE, ON_GPU, Job, compare, options, peak_megabytes, race
from peer import changed, git_and_ours, pixels
from torch import Tensor, nn

from vlp.data.visual import Pixels
from vlp.pretrained import Model
from vlp.pretrained.answering import answer_batch
from vlp.pretrained.store import DTYPES
from vlp.search import Decoding

LENGTH = 16


def peer_job(git: nn.Module, images: Tensor, beams: int) -> Job:
    return partial(git.generate, pixel_values=images, num_beams=beams, min_new_tokens=LENGTH, max_new_tokens=LENGTH)


def our_job(model: Model, raw: Tensor, beams: int, dtype: torch.dtype) -> Job:
    model.network.to(dtype)
    return partial(model.describe, Pixels(raw), Decoding(beams, min_length=LENGTH, max_length=LENGTH))


def captions(dtype: torch.dtype, rounds: int) -> None:
    count = 64 if ON_GPU else 8
    (git, model), (raw, floats) = git_and_ours(), pixels(count)
    for beams in (1, 3, 5):
        jobs = {"peer": peer_job(git.to(dtype), floats.to(dtype), beams), "ours": our_job(model, raw, beams, dtype)}
        times = race(jobs, rounds)
        memory = f"; {peak_megabytes(jobs['ours']):,.0f} MB against {peak_megabytes(jobs['peer']):,.0f} MB"
        compare(f"captioning {count} images with beam {beams}", count, times["ours"], times["peer"], memory)


def clips(dtype: torch.dtype, rounds: int) -> None:
    count = 8 if ON_GPU else 2
    (git, model), (raw, floats) = git_and_ours(frames=6), pixels(count, 6)
    pooled, unpooled = (our_job(one, raw, 3, dtype) for one in (changed(model, clip_pool=2), model))
    times = race({"peer": peer_job(git.to(dtype), floats.to(dtype), 3), "pooled": pooled, "unpooled": unpooled}, rounds)
    for name in ("unpooled", "pooled"):
        compare(f"describing clips of six frames with beam 3, {name}", count, times[name], times["peer"])


def answers(dtype: torch.dtype, rounds: int) -> None:
    count = 64 if ON_GPU else 4
    model, (raw, _) = git_and_ours()[1], pixels(count)
    model.learn_answers({str(number): 1 for number in range(3129)})
    model.network.to(DEVICE, dtype)
    questions = [" ".join(["w2000"] * words) for words in (4, 5, 6, 7, 9)]
    jobs = {
        "shared": partial(answer_batch, model, Pixels(raw), [questions] * count),
        "apart": partial(
            answer_batch, model, Pixels(raw.repeat_interleave(5, 0)), [[one] for one in questions] * count
        ),
    }
    times = race(jobs, rounds)
    compare("five questions an image, against one pass a question", 5 * count, times["shared"], times["apart"])


if __name__ == "__main__":
    CASES = {"captions": captions, "clips": clips, "answers": answers}
    chosen = options(__doc__, list(CASES))
    for case in chosen.cases:
        CASES[case](DTYPES[chosen.precision], chosen.rounds)
