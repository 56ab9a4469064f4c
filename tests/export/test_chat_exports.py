"""SmolVLM and the models of the `lm` presets write the same words in transformers and in ONNX Runtime."""

import json

import numpy as np
import pytest
import torch
import transformers
from exportable import card_example_caption, onnx_example_caption, our_captions, photographs, save, shake
from onnxruntime import InferenceSession
from published import save_causal_model, save_smolvlm, save_tower
from tokenizers import Tokenizer

import vlp
from vlp.generation import Decoding
from vlp.models.build import new_network
from vlp.models.config import ModelConfig
from vlp.pretrained import Model

QUESTION = "Which shape is on the left?"
SCALED_ROTARY = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 256}


def words(texts):
    return [text.split() for text in texts]


def lm_preset(folder, family="Llama", tower="SiglipVision", settings=None, **flags):
    """Save a model that is laid out as the `lm` presets are, with a centre as calibration gives it."""
    save_causal_model(folder / "lm", family, **settings or {})
    save_tower(folder / "tower", tower)
    layout = {
        "lm": str(folder / "lm"),
        "tower": str(folder / "tower"),
        "image_size": 32,
        "pool": 2,
        "pooling": "shuffle",
    }
    network, tokenizer = new_network(ModelConfig(**layout | flags))
    shake(network.projector)
    width = network.spec.vision_encoder.width
    network.projector.centre.view(-1, width).copy_(0.3 * torch.randn(width))
    return save(Model(network, tokenizer, Decoding(beam_size=1, max_length=8), "lm-small"), folder / "model")


def pipeline_replies(export, images, *texts):
    captioner = transformers.pipeline("image-text-to-text", model=export, device="cpu")
    asked = [{"type": "text", "text": text} for text in texts]
    chats = [[{"role": "user", "content": [{"type": "image", "image": str(image)}, *asked]}] for image in images]
    return [captioner(text=chat, return_full_text=False)[0]["generated_text"] for chat in chats]


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    save_smolvlm(folder / "published")
    model = vlp.load(folder / "published", "cpu")
    model.decoding = Decoding(beam_size=1, max_length=8)
    shake(model.network.projector)
    return save(model, folder / "model")


def test_smolvlm_captions_and_answers_alike_in_the_pipeline(smolvlm, vlp_command, tmp_path):
    export, images = tmp_path / "export", photographs(tmp_path)
    vlp_command("export", smolvlm, "--format=transformers", "--output", export)
    config = json.loads((export / "config.json").read_text())
    assert config["architectures"] == ["Idefics3ForConditionalGeneration"]
    assert config["text_config"]["rope_parameters"] == {"rope_type": "default", "rope_theta": 10000}
    captions = our_captions(smolvlm, images)
    assert words(pipeline_replies(export, images)) == words(captions)
    assert card_example_caption(export, images[0]).split() == captions[0].split()
    answers = our_captions(smolvlm, images, prompt=QUESTION, max_length=8)
    assert words(pipeline_replies(export, images, QUESTION)) == words(answers) != words(captions)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"tie_word_embeddings": True}),
        ("Llama", {"rope_parameters": SCALED_ROTARY}),
        ("Mistral", {}),
        ("Qwen2", {}),
        ("Qwen3", {"head_dim": 16}),
    ],
)
def test_each_family_of_the_lm_presets_gives_our_words(family, settings, vlp_command, tmp_path):
    source, export, images = lm_preset(tmp_path, family, settings=settings), tmp_path / "export", photographs(tmp_path)
    vlp_command("export", source, "--format=transformers", "--output", export)
    captions = our_captions(source, images)
    assert words(pipeline_replies(export, images)) == words(captions)
    assert our_captions(export, images, max_length=8) == captions


def test_each_part_that_idefics3_cannot_hold_is_named(vlp_command, tmp_path):
    source = lm_preset(tmp_path, tower="Dinov2", pooling="average", frames=2)
    message = vlp_command("export", source, "--format=transformers", "--output", tmp_path / "export", fails=True)
    assert all(part in message for part in ("in place of SigLIP's", "average pooling", "clip_pool 2", "--format onnx"))


def test_smolvlm_captions_and_answers_alike_in_onnx_runtime(smolvlm, vlp_command, tmp_path):
    export, images = tmp_path / "export", photographs(tmp_path)
    assert "for a clip" in vlp_command("export", smolvlm, "--format=onnx", "--output", export).err
    assert words(onnx_example_caption(export, image) for image in images) == words(our_captions(smolvlm, images))

    config = json.loads((export / "config.json").read_text())
    question = Tokenizer.from_file(str(export / "tokenizer.json")).encode(QUESTION).ids + config["after_question"]
    (export / "config.json").write_text(json.dumps(config | {"prompt": question}))
    answers = our_captions(smolvlm, images, prompt=QUESTION, max_length=8)
    assert words(onnx_example_caption(export, image) for image in images) == words(answers)


@pytest.mark.acceptance  # torch takes seconds to write each graph.
def test_onnx_holds_what_idefics3_cannot(vlp_command, tmp_path):
    source = lm_preset(tmp_path, "Qwen3", tower="Dinov2", pooling="average", frames=2)
    export, images = tmp_path / "export", photographs(tmp_path)
    assert "for a clip" in vlp_command("export", source, "--format=onnx", "--output", export).err
    assert words(onnx_example_caption(export, image) for image in images) == words(our_captions(source, images))
    clips = np.zeros((3, 2, 32, 32, 3), np.uint8)
    visual_tokens, _ = InferenceSession(export / "clip_encoder.onnx").run(None, {"pixels": clips})
    template = json.loads((export / "config.json").read_text())["clip_template"]
    assert visual_tokens.shape[:2] == (3, sum(token < 0 for token in template))
