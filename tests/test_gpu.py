"""The GPU path. It needs no download."""

import copy

import pytest
import torch
from helpers import SMALL_MODEL, history, new_model, rewound

import vlp
from vlp.data.loader import Loader, PatchDrop, Share
from vlp.data.sentences import CaptionWriter
from vlp.data.shapes.samples import Shapes
from vlp.data.source import ListSource
from vlp.objectives.words import WordPrediction

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]


def test_a_compiled_bf16_step_is_the_cpus_and_never_waits_for_the_device():
    model = new_model(tower="test_vit", tower_options={"patch_size": 8}, pool=2, width=64)
    writer = CaptionWriter(model.tokenizer, 40, bidirectional_share=0.25)
    loader = Loader(
        ListSource(Shapes("train", 32)),
        model.viewer,
        writer,
        3,
        32,
        Share(32, pin_memory=True),
        drop=PatchDrop(4, 2, 1),
    )
    batch, device = next(loader.one_pass()), torch.device("cuda")
    plain = WordPrediction(model.network).train()
    fast = copy.deepcopy(plain).to(device, torch.bfloat16)
    fast.network.compile_blocks()
    fast(batch.to(device))["loss"].backward()  # compiles
    fast.zero_grad()
    torch.cuda.set_sync_debug_mode("error")
    try:
        (loss := fast(batch.to(device))["loss"]).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    (expected := plain(batch)["loss"]).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=0.01)
    ours, theirs = (
        torch.cat([value.grad.flatten().float().cpu() for value in one.parameters()]) for one in (fast, plain)
    )
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.99


@pytest.mark.parametrize(
    "recipe",
    [
        ["pretrain"],
        ["pretrain", "--train.zero_stage=2"],
        ["finetune", "coco", "--objective=scst"],
        ["finetune", "video"],
        ["finetune", "vqa"],
    ],
)
def test_each_recipe_trains_and_resumes(vlp_command, tmp_path, recipe):
    flags = [*SMALL_MODEL, "--data.scenes=64", "--train.steps=8", "--train.log_every=1", "--train.save_every=4"]
    flags += ["--train.precision=bf16", "--model.dropout=0.1", "--train.compile=false"]
    assert "cuda in bf16" in vlp_command(*recipe, *flags, "--output", tmp_path / "whole").err
    rewound(tmp_path / "whole", tmp_path / "half", 4)
    vlp_command(*recipe, *flags, "--output", tmp_path / "half")
    assert history(tmp_path / "half")[:5] == pytest.approx(history(tmp_path / "whole")[:5], abs=1e-3)


def test_captions_are_the_cpus(saved_model):
    images = [sample.media for sample in Shapes("test", 8)]
    on_cpu, on_gpu = (vlp.load(saved_model, device).caption(images, beam_size=3) for device in ("cpu", "cuda"))
    assert [one.confidence for one in on_gpu] == pytest.approx([one.confidence for one in on_cpu], rel=0.01)
