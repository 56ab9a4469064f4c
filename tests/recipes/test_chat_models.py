"""Every recipe trains a model that has a causal language model, with LoRA or without."""

import json
import shutil

import pytest
import torch
from helpers import history, write_clip, write_karpathy
from published import save_causal_model, save_smolvlm, save_tower
from safetensors.torch import load_file

import vlp
from vlp.data.shapes.samples import Shapes
from vlp.pretrained.store import read_model

BRIEFLY = ["--train.steps=4", "--train.batch_size=4", "--decoding.max_length=6", "--decoding.beam_size=1"]


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    save_smolvlm(folder, "SmolVLM")
    return folder


@pytest.fixture(scope="module")
def finetuned(smolvlm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    write_karpathy(folder, train=8, val=2)
    settings = {
        "init": smolvlm,
        "data": {"annotations": folder / "dataset.json", "images": folder / "images"},
        "model": {"tiles": 5},
        "train": {"steps": 4, "save_every": 2, "keep_checkpoints": 2, "learning_rate": 0.01, "log_every": 1},
        "decoding": {"max_length": 6},
    }
    return vlp.finetune("coco", output=folder / "run", **settings), settings


def test_lora_changes_only_the_blocks_matrices_and_the_projector(finetuned, smolvlm):
    before, after = (
        read_model(smolvlm).network.stored_weights(),
        load_file(finetuned[0].folder / "model/model.safetensors"),
    )
    assert after.keys() == before.keys()
    changed = {name for name in after if not torch.equal(after[name], before[name])}
    matrices = {name for name in after if name.startswith("language_model.blocks.") and after[name].ndim == 2}
    assert changed == matrices | {"projector.features.weight"}


@torch.no_grad()
def test_merged_adapters_give_the_same_logits(finetuned):
    checkpoint = finetuned[0].folder / "checkpoints/step-00000004"
    models = [read_model(checkpoint, to_resume=to_resume) for to_resume in (True, False)]
    assert ["lora_A" in repr(model.network) for model in models] == [True, False]
    pixels = models[0].image_processor(Shapes("val", 1)[0].media)
    apart, merged = (model.network.eval().prefill(model.see(pixels), [[[5, 6]]])[1] for model in models)
    torch.testing.assert_close(apart, merged, atol=1e-4, rtol=0)


def test_a_lora_run_resumes_exactly(finetuned, tmp_path):
    whole, settings = finetuned
    shutil.copytree(whole.folder, tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000004")
    record = json.loads((tmp_path / "run/run.json").read_text())
    (tmp_path / "run/run.json").write_text(json.dumps(record | {"finished": False}))
    resumed = vlp.finetune("coco", output=tmp_path / "run", **settings)
    for file in ("model.safetensors", "optimizer.safetensors"):
        ours, expected = (load_file(run.folder / "checkpoints/step-00000004" / file) for run in (resumed, whole))
        torch.testing.assert_close(ours, expected, atol=0, rtol=0)


def test_a_finetuned_captioner_still_answers_explains_and_trains_self_critically(finetuned, tmp_path):
    result, settings = finetuned
    image = Shapes("val", 1)[0].media
    assert result.model.answer(image, "What colour is it?")[0].confidence > 0
    assert result.model.explain(image, "a red circle").words == ["a", "red", "circle"]
    vlp.finetune("coco", **settings | {"init": result.folder, "objective": "scst", "output": tmp_path / "run"})
    assert len(history(tmp_path / "run")) == 4


def test_answers_about_clips_and_images_are_learned(smolvlm, tmp_path):
    pictures, rows = [sample.media for sample in Shapes("val", 12)], ["image,question,answer,split"]
    for number in range(4):
        write_clip(tmp_path / f"clip{number}.mp4", pictures[number : number + 6])
        pictures[number].save(tmp_path / f"still{number}.png")
        split = "train" if number else "test"
        rows += [f"clip{number}.mp4,What is it?,red,{split}", f"still{number}.png,What is it?,blue,{split}"]
    (tmp_path / "questions.csv").write_text("\n".join(rows))
    settings = {"data": {"questions": tmp_path / "questions.csv"}, "lora": {"rank": 0}, "output": tmp_path / "run"}
    train = {"steps": 60, "learning_rate": 0.01, "batch_size": 8, "eval_every": 60}
    model = vlp.finetune("vqa", init=smolvlm, train=train, **settings).model
    answers = model.answer([tmp_path / "clip1.mp4", tmp_path / "still1.png"], "What is it?")
    assert [answer.text for answer in answers] == ["red", "blue"]


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    save_causal_model(folder / "lm", tie_word_embeddings=True)
    save_tower(folder / "tower")
    shuffle = ["--model.image_size=32", "--model.pool=2", "--model.pooling=shuffle"]
    return [f"--model.lm={folder / 'lm'}", f"--model.tower={folder / 'tower'}", *shuffle]


@pytest.mark.parametrize(
    "command",
    [
        ["pretrain", "--patch_drop=0.5", "--contrastive=1"],
        ["finetune", "video", "--lora.rank=2"],
        ["finetune", "vqa"],
        ["finetune", "ground", "--lora.rank=2"],
        ["finetune", "dense", "--model.window=8", "--model.frames=2", "--train.eval_every=4"],
    ],
    ids=" ".join,
)
def test_each_recipe_trains_a_causal_language_model(vlp_command, parts, tmp_path, command):
    few = ["--data.scenes=8"] * (command[0] == "finetune")
    vlp_command(*command, *parts, *few, *BRIEFLY, "--train.log_every=1", f"--output={tmp_path / 'run'}")
    losses = history(tmp_path / "run")
    assert len(losses) == 4
    assert losses[-1] < losses[0]
    assert vlp.load(tmp_path / "run", "cpu").chat
