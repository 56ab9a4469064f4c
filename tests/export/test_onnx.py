"""A model that is exported as ONNX writes the same words in ONNX Runtime."""

import json

import numpy as np
import pytest
import torch
from exportable import PAGE, onnx_example_caption, our_captions, photographs, python_blocks, save, save_git, shake
from helpers import ROOT, new_baseline, new_model, random_visual, shapes_texts
from onnxruntime import InferenceSession

from vlp.data.media.features import FeatureWidths
from vlp.generation import Decoding
from vlp.models.build import new_network
from vlp.models.config import ModelConfig
from vlp.pretrained import Model
from vlp.tasks.captioning.head import CaptionHead, TopicHead


def batched_greedy(export, encoder, inputs, steps, after_prompt=()):
    """Return each row's greedy tokens and their log-probability, from one batch."""
    config = json.loads((export / "config.json").read_text())
    visual_tokens, summary = InferenceSession(export / encoder).run(None, inputs)
    decoder, (batch, count, _) = InferenceSession(export / "decoder.onnx"), visual_tokens.shape
    past = np.zeros(config["empty_cache"], np.float32).repeat(batch, axis=2)
    tokens, written = np.array([[-1] * count + config["prompt"] + list(after_prompt)] * batch), []
    total = np.zeros(batch)
    for _ in range(steps):
        feed = {"tokens": tokens, "visual_tokens": visual_tokens, "summary": summary, "past": past}
        log_probs, past = decoder.run(None, feed)
        log_probs[:, config["end_token"]] = -np.inf
        tokens = log_probs.argmax(axis=1)[:, None]
        written.append(tokens)
        total = total + log_probs.max(axis=1)
    return np.concatenate(written, axis=1).tolist(), total.tolist()


def our_greedy(model, inputs, steps, prompt=()):
    decoding, visual = Decoding(beam_size=1, min_length=steps, max_length=steps), model.see(inputs)
    found = model.generate(visual, decoding, [[list(prompt)]] * len(visual.features))
    best = [groups[0][0] for groups in found]
    log_probs = [hypothesis.log_prob for hypothesis in best]
    assert max(log_probs) - min(log_probs) > 1e-2
    return [hypothesis.tokens for hypothesis in best], pytest.approx(log_probs, abs=1e-4)


def test_the_docs_show_the_example_that_an_export_holds():
    example = (ROOT / "vlp" / "export" / "onnx_example.py").read_text().split("\n\n", 1)[1]
    assert example in python_blocks(PAGE.read_text())
    assert len([line for line in example.splitlines() if line]) <= 30


def test_a_video_model_with_every_vector_captions_images_and_clips_alike(vlp_command, tmp_path):
    model = new_model(frames=3, depth=1)
    model.decoding = Decoding(min_length=4, max_length=8)
    shake(model.network)
    model.network.projector.centre.normal_(std=0.2)
    model.network.lm_head.limit_to([model.tokenizer.specials.end, *range(260, len(model.tokenizer), 2)])
    spec = model.network.spec
    model.network.set_heads(CaptionHead(spec, styles=["red"]), TopicHead(spec, [["circle"]]))
    source, export, images = save(model, tmp_path / "model"), tmp_path / "onnx", photographs(tmp_path)

    printed = vlp_command("export", source, "--format=onnx", "--output", export)
    assert printed.out == f"{export}\n"
    assert "The topics head is left out" in printed.err
    assert [onnx_example_caption(export, image) for image in images] == our_captions(source, images, beam_size=1)

    stills = torch.cat([model.image_processor(image).values for image in images], dim=1)[0]
    clips = model.image_processor.blank()._replace(values=stills[torch.tensor([[0, 1, 2], [3, 3, 1], [2, 1, 0]])])
    style = json.loads((export / "config.json").read_text())["styles"]["red"]
    written = batched_greedy(export, "clip_encoder.onnx", {"pixels": clips.values.numpy()}, 6, style)
    assert written == our_greedy(model, clips, 6, model.tokenizer.encode("red:"))
    assert not any(str(ROOT).encode() in file.read_bytes() for file in export.iterdir())


@pytest.mark.acceptance  # torch takes seconds to write each graph.
def test_git_keeps_its_centre_crop_and_the_spacing_of_its_wordpieces(vlp_command, tmp_path):
    source = save_git(tmp_path / "git", words=["a", "##b", "c", "d", ".", ",", "!", "?", ")"])
    export, images = tmp_path / "onnx", photographs(tmp_path)
    vlp_command("export", source, "--format=onnx", "--output", export)
    expected = our_captions(source, images, beam_size=1)
    assert set("".join(expected)) & set(".,!?)")
    assert [onnx_example_caption(export, image) for image in images] == expected


@pytest.mark.acceptance
def test_a_model_of_stored_features_takes_any_number_of_regions(vlp_command, tmp_path):
    torch.manual_seed(0)
    network, tokenizer = new_network(ModelConfig(width=32, depth=1), FeatureWidths(12, 0), shapes_texts())
    shake(network)
    model, export = Model(network.eval(), tokenizer, Decoding(), "tiny"), tmp_path / "onnx"
    vlp_command("export", save(model, tmp_path / "model"), "--format=onnx", "--output", export)
    visual = random_visual(3, 8)._replace(times=None)
    inputs = {"features": visual.features.numpy(), "boxes": visual.boxes.numpy()}
    assert batched_greedy(export, "encoder.onnx", inputs, 5) == our_greedy(model, visual, 5)
    assert not (export / "caption.py").exists()


@pytest.mark.parametrize("format", ["onnx", "transformers"])
def test_a_baseline_is_refused_by_name(vlp_command, tmp_path, format):
    source = save(new_baseline("up_down"), tmp_path / "model")
    message = vlp_command("export", source, "--format", format, "--output", tmp_path / "out", fails=True)
    assert "baseline up_down" in message
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
