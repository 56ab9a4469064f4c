"""Captioning against `transformers`' GIT on the same weights, precision and length; and answering many questions."""

import copy
from dataclasses import replace
from functools import partial

import torch
from measure import DEVICE, ON_GPU, Job, compare, options, peak_flops, peak_megabytes, race
from peer import changed, git_and_ours, pixels
from torch import Tensor, nn

from vlp.data.media.tensors import Pixels
from vlp.generation import Decoding
from vlp.kernels import pack_for_inference, use_fast_kernels
from vlp.models.flops import lm_head_flops, visual_token_count
from vlp.pretrained import Model
from vlp.pretrained.loading import DTYPES
from vlp.tasks.vqa.head import AnswerHead
from vlp.tasks.vqa.inference import answer_batch

LENGTH = 16


def peer_job(git: nn.Module, images: Tensor, beams: int) -> Job:
    return partial(git.generate, pixel_values=images, num_beams=beams, min_new_tokens=LENGTH, max_new_tokens=LENGTH)


def our_job(model: Model, raw: Tensor, beams: int, dtype: torch.dtype, int8: bool = False) -> tuple[Job, float]:
    """Return our captioning, with the model prepared as `vlp.load` does it, and its useful arithmetic."""
    model = replace(model, network=copy.deepcopy(model.network).to(dtype))
    pack_for_inference(network := model.network, int8)
    images, frames = raw.shape[:2]
    visual_tokens, tokens = visual_token_count(network, Pixels(raw)), images * beams * LENGTH
    flops = images * frames * network.vision_encoder.spec.flops
    flops += network.flops(images, visual_tokens, tokens, images * beams) + tokens * lm_head_flops(network)

    @torch.no_grad()
    def run() -> None:
        model.generate(model.see(Pixels(raw)), Decoding(beams, min_length=LENGTH, max_length=LENGTH))

    run()  # Weights are packed at their second use.
    return run, flops


def captions(precision: str, rounds: int) -> None:
    count, dtype = 64 if ON_GPU else 8, DTYPES[precision]
    (git, model), (raw, floats) = git_and_ours(), pixels(count)
    for beams in (1, 3, 5):
        ours, flops = our_job(model, raw, beams, dtype)
        jobs = {"peer": peer_job(git.to(dtype), floats.to(dtype), beams), "ours": ours}
        if beams == 1 and not ON_GPU:
            jobs["int8"] = our_job(model, raw, beams, dtype, int8=True)[0]
            jobs["fp32"] = peer_job(copy.deepcopy(git).float(), floats, beams)
        times = race(jobs, rounds)
        compare(
            f"captioning, beam {beams} (images)", count, times["ours"], times["peer"], flops / peak_flops(precision)
        )
        if "int8" in times:
            compare(f"the same in int8, against the peer in {precision}", count, times["int8"], times["peer"])
            compare("the same in int8, against the peer in fp32, its default", count, times["int8"], times["fp32"])
    print("peak MB with beam 5:", {name: round(peak_megabytes(job)) for name, job in jobs.items()})


def clips(precision: str, rounds: int) -> None:
    count, dtype = 8 if ON_GPU else 1, DTYPES[precision]
    (git, model), (raw, floats) = git_and_ours(frames=6), pixels(count, 6)
    ours, flops = our_job(changed(model, clip_pool=2), raw, 3, dtype)
    times = race({"peer": peer_job(git.to(dtype), floats.to(dtype), 3), "ours": ours}, rounds)
    compare(
        "describing clips of six frames, pooled, beam 3",
        count,
        times["ours"],
        times["peer"],
        flops / peak_flops(precision),
    )


def answers(precision: str, rounds: int) -> None:
    count = 64 if ON_GPU else 4
    model, (raw, _) = git_and_ours()[1], pixels(count)
    classes = [str(number) for number in range(3129)]
    model.network.set_heads(AnswerHead(model.network.spec, classes, max_question_tokens=32))
    use_fast_kernels(model.network)
    model.network.to(DEVICE, DTYPES[precision])
    questions = [" ".join(["w2000"] * words) for words in (4, 5, 6, 7, 9)]
    jobs = {
        "shared": partial(answer_batch, model, Pixels(raw), [questions] * count),
        "apart": partial(
            answer_batch, model, Pixels(raw.repeat_interleave(5, 0)), [[question] for question in questions] * count
        ),
    }
    times = race(jobs, rounds)
    compare("five questions an image, against a pass of ours for each", 5 * count, times["shared"], times["apart"])


if __name__ == "__main__":
    CASES = {"captions": captions, "clips": clips, "answers": answers}
    chosen = options(__doc__, list(CASES))
    for case in chosen.cases:
        CASES[case](chosen.precision, chosen.rounds)
