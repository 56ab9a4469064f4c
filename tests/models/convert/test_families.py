"""Published language models and towers compute what transformers does. Real weights need `-m acceptance`."""

import pytest
import timm
import torch
import transformers
from helpers import captions_as_text, new_model, random_pixels
from published import save_causal_model, save_random, save_tokenizer, save_tower

from vlp.errors import UserError
from vlp.models.backbones import new_backbone, stored_backbone
from vlp.models.config import ModelConfig

TOKENS = [5, 17, 9, 120, 33, 8]
LLAMA_3_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA_3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@torch.no_grad()
def text_logits(network, bidirectional=False):
    text = captions_as_text([[[*TOKENS[1:], 0]]], start=TOKENS[0])
    if bidirectional:
        text = text._replace(bidirectional=torch.ones_like(text.bidirectional))
    hidden = network.hidden_states(network.empty_prefix(1, torch.device("cpu")), text)
    return network.lm_head(hidden)[: len(TOKENS)]


def assert_same_logits(ours, published):
    with torch.no_grad():
        expected = published(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(ours[:, : expected.shape[1]], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"tie_word_embeddings": True}),
        ("Llama", {"rope_parameters": LLAMA_3_ROPE}),
        ("Mistral", {}),
        ("Qwen2", {}),
        ("Qwen3", {"head_dim": 16}),
    ],
)
def test_a_causal_language_model_gives_the_same_logits(tmp_path, family, settings):
    published = save_causal_model(tmp_path, family, **settings)
    assert_same_logits(text_logits(new_model(lm=str(tmp_path)).network), published)


@pytest.mark.parametrize("family", ["Roberta", "XLMRoberta", "DistilBert"])
def test_a_relative_of_bert_gives_the_same_logits(tmp_path, family):
    roles = {
        "cls_token": "<s>",
        "pad_token": "<pad>",
        "sep_token": "</s>",
        "unk_token": "<unk>",
        "mask_token": "<mask>",
    }
    tokenizer = save_tokenizer(tmp_path, roles.values(), **roles)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": len(tokenizer)}
    config = getattr(transformers, f"{family}Config")(**sizes)
    published = save_random(tmp_path, getattr(transformers, f"{family}ForMaskedLM"), config)
    assert_same_logits(text_logits(new_model(bert=str(tmp_path)).network, bidirectional=True), published)


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("flag", "name", "model_class"),
    [
        ("lm", "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
        ("bert", "FacebookAI/roberta-base", "AutoModelForMaskedLM"),
    ],
)
def test_a_real_language_model_gives_the_same_logits(flag, name, model_class):
    published = getattr(transformers, model_class).from_pretrained(name, dtype=torch.float32)
    assert_same_logits(text_logits(new_model(**{flag: name}).network, bidirectional=flag == "bert"), published)


@torch.no_grad()
def assert_same_tokens(name, published, size):
    backbone, spec = new_backbone(ModelConfig(tower=name, image_size=size), pretrained=True)
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    output = published(images)
    expected = output.last_hidden_state
    if spec.pooled_vector == "token":
        expected = torch.cat([output.pooler_output[:, None], expected], dim=1)
    elif norm := getattr(getattr(published, "vision_model", published), "post_layernorm", None):
        expected = norm(expected)  # transformers' CLIP normalises only its class token.
    assert spec.class_tokens == 1
    torch.testing.assert_close(backbone(images), expected, atol=1e-3, rtol=0)
    return backbone, spec


@pytest.mark.parametrize(("family", "size"), [("SiglipVision", 32), ("CLIPVision", 32), ("Dinov2", 48)])
def test_a_transformers_tower_gives_the_same_tokens_and_is_rebuilt_without_its_folder(tmp_path, family, size):
    backbone, spec = assert_same_tokens(str(tmp_path), save_tower(tmp_path, family), size)
    assert spec.mean == (0.4, 0.4, 0.4)
    rebuilt = stored_backbone(ModelConfig(tower="gone/since", image_size=size), spec)
    assert rebuilt.state_dict().keys() == backbone.state_dict().keys()


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("name", "model_class"),
    [("google/siglip2-base-patch16-224", "SiglipVisionModel"), ("facebook/dinov2-small", "Dinov2Model")],
)
def test_a_real_tower_gives_the_same_tokens(name, model_class):
    assert_same_tokens(name, getattr(transformers, model_class).from_pretrained(name, dtype=torch.float32), 224)


def test_a_timm_tower_loads_by_its_hub_name_and_is_rebuilt_without_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    snapshot, refs = tmp_path / "models--me--vit/snapshots" / ("a" * 40), tmp_path / "models--me--vit/refs"
    refs.mkdir(parents=True)
    (refs / "main").write_text(snapshot.name)
    published = timm.create_model("test_vit", depth=2)
    timm.models._hub.save_for_hf(published, snapshot, model_args={"depth": 2}, safe_serialization=True)

    config = ModelConfig(tower="hf-hub:me/vit", image_size=64)
    backbone, spec = new_backbone(config, pretrained=True)
    assert torch.equal(backbone.blocks[1].mlp.fc1.weight, published.blocks[1].mlp.fc1.weight)
    (refs / "main").unlink()
    assert stored_backbone(config, spec).state_dict().keys() == backbone.state_dict().keys()
    with pytest.raises(UserError, match="the hub cannot be reached"):
        new_backbone(config, pretrained=True)


@torch.no_grad()
def test_a_cnns_pooled_vector_stands_for_the_whole_picture():
    visual = new_model(tower="resnet10t", image_size=64).see(random_pixels(2, 64))
    assert visual.whole.tolist() == [[True, False, False, False, False]] * 2
    torch.testing.assert_close(visual.features[:, 0], visual.features[:, 1:].mean(dim=1))


@pytest.mark.parametrize(
    ("flag", "message"),
    [("bert", "is a causal language model; name it with --model.lm"), ("tower", "name a SigLIP, CLIP, DINOv2")],
)
def test_a_model_under_the_wrong_flag_is_refused(tmp_path, flag, message):
    save_causal_model(tmp_path)
    with pytest.raises(UserError, match=message):
        new_model(**{flag: str(tmp_path)})


def test_an_unknown_family_is_refused_with_those_that_work(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"--model.lm: .* is a gpt2 model; vlp takes bert, .*qwen3"):
        new_model(lm=str(tmp_path))
