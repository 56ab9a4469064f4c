"""A GIT checkpoint loads, and computes what transformers' GIT does."""

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from helpers import captions_as_text
from PIL import Image
from safetensors.torch import load_file, save_file

import vlp
from vlp.data.media.tensors import Pixels
from vlp.errors import UserError
from vlp.models.convert.git import NAMES

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(95))]


def saved_git(folder, frames=None):
    torch.manual_seed(0)
    vision = {
        "hidden_size": 24,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
    }
    config = transformers.GitConfig(
        vision_config=vision, vocab_size=100, hidden_size=32, num_hidden_layers=2, num_attention_heads=4,
        intermediate_size=48, bos_token_id=2, eos_token_id=3, num_image_with_embedding=frames,
    )  # fmt: skip
    git = transformers.GitForCausalLM(config).eval()
    with torch.no_grad():
        for parameter in git.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    git.save_pretrained(folder)
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": 36}, crop_size=32, image_mean=[0.4, 0.5, 0.6])
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})
    transformers.GitProcessor(pixels, tokenizer).save_pretrained(folder)
    return git, pixels


def photographs(count):
    noise = np.random.default_rng(0).integers(256, size=(count, 6, 6, 3), dtype=np.uint8)
    return [
        Image.fromarray(pixels).resize((70 + 13 * number, 95), Image.Resampling.BICUBIC)
        for number, pixels in enumerate(noise)
    ]


def our_logits(model, inputs, tokens):
    network = model.network
    text = captions_as_text([[[*tokens[1:], 0]]], start=tokens[0])
    return network.lm_head(network.hidden_states(network.projector(network.see(inputs)), text))[: len(tokens)]


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@torch.no_grad()
def test_logits_and_greedy_tokens_are_gits(tmp_path):
    git, processor = saved_git(tmp_path)
    model, images, tokens = vlp.load(tmp_path, "cpu"), photographs(4), [2, 10, 20, 30]
    pixels = processor(images, return_tensors="pt")["pixel_values"]
    expected = git(torch.tensor([tokens]), pixel_values=pixels[:1]).logits[0, -4:]
    torch.testing.assert_close(
        our_logits(model, model.image_processor(images[0]), tokens), expected, atol=1e-4, rtol=1e-4
    )

    theirs = git.generate(
        pixel_values=pixels, max_new_tokens=10, min_new_tokens=10, suppress_tokens=[0, 1, 2, 4], use_cache=False
    )
    ours = model.caption(images, beam_size=1, min_length=10, max_length=10)
    assert [caption.text for caption in ours] == [" ".join(WORDS[token] for token in row[1:]) for row in theirs]


@torch.no_grad()
@pytest.mark.parametrize("spelling", ["temporal", "temperal"])
def test_a_video_checkpoint_gives_gits_logits(tmp_path, spelling):
    git, processor = saved_git(tmp_path, frames=3)
    rewrite(tmp_path, lambda weights: {name.replace("temporal", spelling): value for name, value in weights.items()})
    model, frames, tokens = vlp.load(tmp_path, "cpu"), photographs(3), [2, 10, 20]
    expected = git(
        torch.tensor([tokens]), pixel_values=processor(frames, return_tensors="pt")["pixel_values"][None]
    ).logits
    clip = Pixels(torch.cat([model.image_processor(frame).values for frame in frames], dim=1))
    torch.testing.assert_close(our_logits(model, clip, tokens), expected[0, -3:], atol=1e-4, rtol=1e-4)


def test_the_names_map_in_both_directions(tmp_path):
    git, _ = saved_git(tmp_path)
    published = dict(git.state_dict())
    ours, stored = NAMES.to_ours(published), vlp.load(tmp_path, "cpu").network.stored_weights()
    assert all(torch.equal(value.flatten(), stored[name].flatten()) for name, value in ours.items())
    assert stored.keys() - ours.keys() == {
        "language_model.segment_embedding.weight",
        "projector.centre",
        "projector.summary.weight",
        "projector.boxes.weight",
    }
    torch.testing.assert_close(NAMES.to_theirs(ours), published, atol=0, rtol=0)


def test_a_weight_left_unused_is_refused(tmp_path):
    saved_git(tmp_path)
    rewrite(tmp_path, lambda weights: weights | {"git.adapter.weight": torch.zeros(1)})
    with pytest.raises(UserError, match=r"does not use: git\.adapter\.weight"):
        vlp.load(tmp_path)


def test_finetuning_starts_from_git_and_keeps_its_preprocessing(tmp_path, vlp_command):
    saved_git(tmp_path / "git")
    photographs(1)[0].save(tmp_path / "a.png")
    (tmp_path / "captions.csv").write_text("file,caption\na.png,w1 w2\n")
    flags = [f"--data.annotations={tmp_path / 'captions.csv'}", "--data.hold_out=0", "--train.batch_size=1"]
    flags += ["--train.steps=1", "--train.learning_rate=0", "--decoding.max_length=5"]
    vlp_command("finetune", "coco", "--init", tmp_path / "git", *flags, "--output", tmp_path / "run")
    before, after = (vlp.load(tmp_path / name).caption(photographs(2), max_length=5) for name in ("git", "run"))
    assert after == before


def test_the_advice_for_a_pickled_video_checkpoint_keeps_its_time_embedding(tmp_path, monkeypatch):
    git, _ = saved_git(tmp_path, frames=3)
    expected = vlp.load(tmp_path, "cpu").network.projector.times
    (tmp_path / "model.safetensors").unlink()
    published = {name.replace("temporal", "temperal"): value for name, value in git.state_dict().items()}
    torch.save(published, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="opens no pickles") as refusal:
        vlp.load(tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(str(refusal.value).split("`")[1], {"torch": torch, "safetensors": safetensors})
    assert torch.equal(vlp.load(tmp_path, "cpu").network.projector.times, expected)


@pytest.mark.parametrize("garbage", [0.0, float("nan"), 4e-41, 3e30])
def test_an_uninitialised_time_embedding_is_refused(tmp_path, garbage):
    saved_git(tmp_path, frames=3)
    rewrite(tmp_path, lambda weights: weights | {"git.img_temporal_embedding.1": torch.full((1, 1, 24), garbage)})
    with pytest.raises(UserError, match="lost its time embedding"):
        vlp.load(tmp_path)
