"""The `base` preset on real shards, through the real launcher. It runs on a GPU where there is one."""

import json
import math
import os
from pathlib import Path

import pytest
import torch
from helpers import deepspeed, history, launch, started

pytestmark = pytest.mark.acceptance

STEPS = 4
CAPTIONS = 500  # Sharding all of Flickr8k would take longer than the run.
# With no card behind the CUDA device, its bf16 is emulated on the CPU, and a step takes minutes.
PRECISION = "auto" if any(Path("/dev").glob("nvidia[0-9]*")) else "fp32"


@pytest.mark.parametrize("data", ["cc12m", "flickr8k"])
def test_base_trains_on_real_shards_is_killed_and_resumes(real_data, tmp_path, data):
    shards, output = real_data / "conceptual_captions" / "cc12m-train-0000.tar", tmp_path / "run"
    if data == "flickr8k":
        shards, flickr = tmp_path / "shards", real_data / "flickr8k"
        captions = tmp_path / "Flickr8k.token.txt"
        captions.write_text("\n".join((flickr / captions.name).read_text().splitlines()[:CAPTIONS]))
        launch("vlp", "shard", captions, "--images", flickr / "images", "--output", shards)
    recipe = ["launch/pretrain.py", "--config=base", f"--data.shards={shards}", f"--output={output}"]
    recipe += [f"--train.steps={STEPS}", "--train.batch_size=4", "--train.log_every=1", "--train.save_every=2"]
    recipe += ["--train.keep_checkpoints=1", "--data.val_samples=4", f"--train.precision={PRECISION}"]
    recipe += ["--decoding.beam_size=1", "--decoding.max_length=8"]  # An untrained model writes up to the limit.
    gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0") if torch.cuda.is_available() else ""}
    with started([*deepspeed(), *recipe], output, lines=3, **gpu):
        pass  # Leaving the block kills the launcher and its ranks with SIGKILL.
    before = history(output)
    assert not json.loads((output / "run.json").read_text())["finished"]

    log = launch(*deepspeed(), *recipe, **gpu).stderr
    assert f"1 × {'cuda' if torch.cuda.is_available() else 'cpu'}" in log
    assert "Resuming after step 2" in log
    assert history(output, "step") == list(range(1, STEPS + 1))
    assert history(output)[:3] == pytest.approx(before[:3], abs=1e-3)  # The third step was taken twice.
    assert all(map(math.isfinite, history(output)))
    assert (output / "model" / "model.safetensors").exists()
