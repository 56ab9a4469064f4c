"""Finetuning on clips, from files, shards and stored features."""

import json

import av
import numpy as np
import pytest
from helpers import SMALL_MODEL, history, write_tar

import vlp
from vlp.data.media.tensors import even_times
from vlp.data.shapes.motion import captioned_clip
from vlp.data.shapes.samples import Shapes

SHORT = [*SMALL_MODEL, "--train.steps=2", "--train.batch_size=4", "--train.log_every=1"]


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("clips"), ["video,caption"]
    for sample in Shapes("train", 8, captioned_clip):
        with av.open(folder / f"{sample.key}.mp4", "w") as container:
            stream = container.add_stream("mpeg4", rate=4, width=128, height=128)
            for frame in [*map(av.VideoFrame.from_image, sample.media.frames(even_times(8), None)), None]:
                container.mux(stream.encode(frame))
        rows += [f"{sample.key},{caption.text}" for caption in sample.texts]
    (folder / "clips.csv").write_text("\n".join(rows))
    return folder


def test_clips_train_from_files_and_are_captioned_beside_images(vlp_command, clips, saved_model, tmp_path):
    vlp_command(
        "finetune",
        "video",
        *SHORT,
        "--init",
        saved_model,
        "--data.annotations",
        clips / "clips.csv",
        "--output",
        tmp_path,
    )
    (predicted, _) = read(tmp_path / "predictions" / "val.json")
    clip, image = clips / f"{predicted['image_id']}.mp4", Shapes("test", 1)[0].media
    for folder in (saved_model, tmp_path):
        model = vlp.load(folder)
        assert [caption.text for caption in model.caption([clip, image, clip])] == [
            model.caption(media)[0].text for media in (clip, image, clip)
        ]
    assert model.caption(clip)[0].text == predicted["caption"]
    assert len(vlp_command("caption", clips, "--model", tmp_path).out.splitlines()) == 8


def test_clips_train_from_shards_and_a_damaged_one_is_named(vlp_command, clips, tmp_path):
    members = [
        member
        for clip in clips.glob("*.mp4")
        for member in ((clip.name, clip.read_bytes()), (f"{clip.stem}.txt", "it moves"))
    ]
    write_tar(tmp_path / "clips.tar", [*members, ("cut.mp4", members[0][1][:400]), ("cut.txt", "it is cut off")])
    log = vlp_command(
        "finetune", "video", *SHORT, "--data.shards", tmp_path / "clips.tar", "--output", tmp_path / "run"
    ).err
    assert "clips.tar:cut: " in log
    assert history(tmp_path / "run", "samples") == [4, 7]


def test_stored_frame_features_train(vlp_command, clips, tmp_path):
    for rows, clip in enumerate(sorted(clips.glob("*.mp4"))):
        np.save(tmp_path / f"{clip.stem}.npy", np.random.default_rng(rows).random((1 + 10 * rows, 12), np.float32))
    flags = ["--data.annotations", clips / "clips.csv", "--data.videos", tmp_path]
    vlp_command("finetune", "video", *SHORT, *flags, "--output", tmp_path / "run")
    model = vlp.load(tmp_path / "run")
    assert model.network.projector.times.abs().sum() > 0
    (predicted, _) = read(tmp_path / "run" / "predictions" / "val.json")
    assert model.caption(tmp_path / f"{predicted['image_id']}.npy")[0].text == predicted["caption"]


def test_the_msvd_files_train_and_are_captioned_as_they_are(vlp_command, real_data, tmp_path):
    flags = [
        "--data.annotations",
        real_data / "msvd" / "sents_lc_nopunc.txt",
        "--data.videos",
        real_data / "msvd" / "videos",
    ]
    vlp_command("finetune", "video", *SHORT, *flags, "--output", tmp_path)
    assert history(tmp_path, "bad_samples") == [0, 0]
    assert len(vlp_command("caption", real_data / "msvd" / "videos", "--model", tmp_path).out.splitlines()) == 8
