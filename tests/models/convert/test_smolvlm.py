"""SmolVLM computes what transformers does. Real weights and their own processors need `-m acceptance`."""

import json

import numpy as np
import pytest
import torch
import transformers
from helpers import captions_as_text, new_model, write_clip
from published import save_smolvlm

import vlp
from vlp.data.media.sources import VideoFile
from vlp.data.media.tensors import even_times, join
from vlp.data.media.tiles import tile_grid
from vlp.data.shapes.samples import Shapes
from vlp.data.text.sequences import VISUAL_SLOT
from vlp.errors import UserError

SMOLVLM, SMOLVLM_2 = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@pytest.fixture(scope="module", params=["Idefics3", "SmolVLM"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    published = save_smolvlm(folder, request.param)
    return vlp.load(folder, "cpu", tiles=7), published


def picture(width, height):
    return Shapes("val", 1)[0].media.resize((width, height))


def their_inputs(model, published, pixels, after_image):
    template = pixels.template.masked_fill(pixels.template == VISUAL_SLOT, published.config.image_token_id)
    tokens = torch.cat([template, torch.tensor([after_image])], dim=1)
    values = pixels.values.permute(0, 1, 4, 2, 3) / 127.5 - 1
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "pixel_values": values}


@torch.no_grad()
def assert_same_logits(model, published, pixels):
    network, reply = model.network, model.tokenizer.caption("A red circle.")
    text = captions_as_text([[[*reply, 0]]], start=model.tokenizer.specials.start)
    ours = network.lm_head(network.hidden_states(network.prefix(model.see(pixels)), text))[: len(reply) + 1]
    inputs = their_inputs(model, published, pixels, model.chat.turn(model.chat.spec.caption_prompt) + reply)
    torch.testing.assert_close(ours, published(**inputs).logits[0, -len(ours) :], atol=1e-3, rtol=0)


def their_reply(model, published, pixels, prompt, length):
    inputs = their_inputs(model, published, pixels, model.chat.turn(prompt))
    settings = {"eos_token_id": model.vocabulary.end, "suppress_tokens": model.vocabulary.unwritable}
    tokens = published.generate(**inputs, max_new_tokens=length, min_new_tokens=1, do_sample=False, **settings)
    return model.tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :].tolist())


def test_tiles_and_clips_give_the_same_logits(pair, tmp_path):
    model, published = pair
    for media, pictures in [(picture(90, 60), 7), (picture(50, 50), 5), (VideoFile(write_clip(tmp_path / "a.mp4")), 4)]:
        pixels = model.image_processor(media)
        assert pixels.values.shape[1] == pictures
        assert_same_logits(model, published, pixels)


def test_a_batch_with_unequal_tiles_gives_each_image_the_words_of_transformers(pair):
    model, published = pair
    images = [picture(90, 60), picture(50, 50), picture(20, 100)]
    assert join([model.image_processor(image) for image in images]).present is not None
    for prompt in (None, "What is here?"):
        asked = prompt or model.chat.spec.caption_prompt
        expected = [their_reply(model, published, model.image_processor(image), asked, 6) for image in images]
        assert [caption.text for caption in model.caption(images, prompt=prompt, max_length=6)] == expected


def test_questions_that_share_an_image_get_the_answers_that_they_get_alone(pair):
    model, questions = pair[0], ["What colour is it?", "How many?", "Is <image> text?"]
    together = model.answer(picture(90, 60), questions)
    alone = [model.answer(picture(90, 60), question)[0] for question in questions]
    assert [answer.text for answer in together] == [answer.text for answer in alone]


def test_a_prompt_cannot_hold_special_tokens_or_be_endless(pair):
    model = pair[0]
    assert not {model.vocabulary.end, *model.vocabulary.unwritable} & {*model.chat.plain("<image><end_of_utterance>")}
    with pytest.raises(UserError, match="the prompt has"):
        model.caption(picture(32, 32), prompt="word " * 5000)


def test_tiles_follow_the_pictures_shape_and_keep_to_the_limit():
    assert tile_grid(640, 480, 13) == (3, 4)
    assert tile_grid(100, 900, 5) == (4, 1)
    for width, height, most in np.random.default_rng(0).integers(1, 38, (200, 3)).tolist():
        rows, columns = tile_grid(width, height, most)
        assert rows * columns + 1 <= most
        assert (rows - columns) * (height - width) >= 0


@pytest.mark.acceptance
@pytest.mark.parametrize("name", [SMOLVLM, SMOLVLM_2])
def test_real_weights_give_the_same_logits_in_their_own_template(name, tmp_path):
    model = vlp.load(name, "cpu")
    published = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor, prompt = transformers.AutoProcessor.from_pretrained(name), model.chat.spec.caption_prompt

    def chat_text(kind):
        turn = {"role": "user", "content": [{"type": kind}, {"type": "text", "text": prompt}]}
        return processor.apply_chat_template([turn], add_generation_prompt=True)

    def assert_same(pixels, expected, pixel_tolerance):
        ours = their_inputs(model, published, pixels, model.chat.turn(prompt))
        assert ours["input_ids"].tolist() == expected["input_ids"].tolist()
        assert (ours["pixel_values"] - expected["pixel_values"]).abs().mean() < pixel_tolerance
        assert_same_logits(model, published, pixels)

    wide = picture(1024, 512)
    whole = processor(text=chat_text("image"), images=[wide], do_image_splitting=False, return_tensors="pt")
    assert_same(model.image_processor(wide), whole, 0.01)
    tiled = processor(text=chat_text("image"), images=[wide], size={"longest_edge": 1024}, return_tensors="pt")
    assert_same(vlp.load(name, "cpu", tiles=3).image_processor(wide), tiled, 0.01)

    clip = VideoFile(write_clip(tmp_path / "clip.mp4", [sample.media for sample in Shapes("clip", 16)], rate=2))
    pixels = model.image_processor(clip)
    if name == SMOLVLM:  # Its processor takes no video.
        assert_same_logits(model, published, pixels)
        return
    frames = np.stack([np.asarray(frame) for frame in clip.frames(even_times(4), None)])
    metadata = transformers.video_utils.VideoMetadata(16, fps=2, duration=8, frames_indices=[2, 6, 10, 14])
    video = {"videos": [[frames]], "video_metadata": [metadata], "do_sample_frames": False}
    assert_same(pixels, processor(text=chat_text("video"), **video, return_tensors="pt"), 0.01)


def test_an_image_model_with_tiles_takes_clips_among_its_images(tmp_path):
    model, files = new_model(tiles=7), [picture(90, 60), write_clip(tmp_path / "clip.mp4"), picture(20, 100)]
    assert [caption.text for caption in model.caption(files)] == [model.caption(file)[0].text for file in files]


def test_the_commands_name_their_default_model_and_use_it(vlp_command, monkeypatch, tmp_path):
    save_smolvlm(tmp_path / "default")
    monkeypatch.setattr("vlp.cli.models.DEFAULT_MODEL", str(tmp_path / "default"))
    picture(40, 30).save(tmp_path / "a.png")
    (expected,) = vlp.load(tmp_path / "default", tiles=5).caption(tmp_path / "a.png", prompt="Read it.", max_length=4)
    printed = vlp_command("caption", tmp_path / "a.png", "--prompt=Read it.", "--tiles=5", "--max_length=4", "--json")
    assert json.loads(printed.out)["caption"] == expected.text
    assert f"Using {tmp_path / 'default'}, a download of" in printed.err
    assert "confidence" in vlp_command("answer", tmp_path / "a.png", "What is it?").err
