"""Video finetuning does not validate on clips that its starting model was pretrained on."""

import json
import shutil
from functools import partial

from helpers import SMALL_MODEL, rewound, write_clip, write_tar

SHORT = ["--train.steps=2", "--train.batch_size=2", "--train.save_every=1", "--model.frames=2"]


def test_nothing_is_held_out_of_the_pretraining_shards(vlp_command, tmp_path):
    clip = write_clip(tmp_path / "clip.mp4").read_bytes()
    for name in ("seen", "other"):
        members = [member for key in range(4) for member in ((f"{key}.mp4", clip), (f"{key}.txt", f"{name} {key}"))]
        write_tar(tmp_path / name / "clips.tar", members)
    start = tmp_path / "start"
    vlp_command("pretrain", *SMALL_MODEL, *SHORT, "--data.shards", tmp_path / "seen", "--output", start)
    finetune = partial(vlp_command, "finetune", "video", *SHORT, "--decoding.max_length=4", "--init", start / "model")

    log = finetune("--data.shards", tmp_path / "other", "--output", tmp_path / "validated").err
    assert "1 of the 4 training images are held out" in log

    on_seen = partial(finetune, "--data.shards", tmp_path / "seen", "--data.hold_out=0.5")
    assert "--data.val_shards" in on_seen("--output", tmp_path / "run").err
    settings = json.loads((tmp_path / "run" / "run.json").read_text())["settings"]
    assert settings["--data.annotations"].startswith("4 training samples")
    assert not (tmp_path / "run" / "scores.json").exists()

    rewound(tmp_path / "run", tmp_path / "half", 1)
    shutil.rmtree(start)
    assert "Keeping the last model" in on_seen("--output", tmp_path / "half").err
