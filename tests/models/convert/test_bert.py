"""A model that starts from a BERT computes what that BERT does."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from vlp.data.batch import pack
from vlp.data.text.sequences import TokenSequence
from vlp.errors import UserError
from vlp.models.build import new_network
from vlp.models.config import ModelConfig
from vlp.models.convert.bert import NAMES

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "d"]


def saved_bert(folder, depth=1):
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=16, num_hidden_layers=depth, num_attention_heads=2, intermediate_size=20
    )
    bert = transformers.BertForMaskedLM(config).eval().requires_grad_(False)
    for parameter in bert.parameters():
        parameter.normal_()
    bert.save_pretrained(folder)
    transformers.BertTokenizer(vocab={token: number for number, token in enumerate(TOKENS)}).save_pretrained(folder)
    return bert


@torch.no_grad()
def test_on_text_alone_the_language_model_is_bert():
    name, sentences = "sentence-transformers/all-MiniLM-L6-v2", ["A dog's t-shirt.", "Two cats sleep on a warm sofa"]
    network, tokenizer = new_network(ModelConfig(bert=name))
    bert, theirs = transformers.BertModel.from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    inputs = theirs(sentences, padding=True, return_tensors="pt")
    expected = bert(**inputs).last_hidden_state[inputs["attention_mask"].bool()]

    encoded = [[tokenizer.specials.start, *tokenizer.encode(text), tokenizer.specials.end] for text in sentences]
    text = pack([[TokenSequence(tokens, tokens, True) for tokens in encoded]])
    ours = network.eval().hidden_states(network.empty_prefix(1, torch.device("cpu")), text)
    torch.testing.assert_close(ours[: len(expected)], expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_berts_masked_language_modelling_head_is_kept(tmp_path):
    bert, hidden = saved_bert(tmp_path), torch.randn(3, 16)
    network, _ = new_network(ModelConfig(bert=str(tmp_path)))
    torch.testing.assert_close(network.lm_head(hidden), bert.cls(hidden))


def test_the_names_map_in_both_directions(tmp_path):
    saved_bert(tmp_path, depth=11)  # The last block's number has two digits.
    published = transformers.BertForMaskedLM.from_pretrained(tmp_path).state_dict()
    del published["cls.predictions.decoder.weight"], published["cls.predictions.decoder.bias"]  # These are tied.
    ours = NAMES.to_ours(published)
    stored = new_network(ModelConfig(bert=str(tmp_path)))[0].stored_weights()
    assert ours.keys() == {name for name in stored if name.startswith(("language_model.", "lm_head."))}
    assert torch.equal(
        ours["language_model.blocks.10.qkv.bias"][16:32], published["bert.encoder.layer.10.attention.self.key.bias"]
    )
    torch.testing.assert_close(NAMES.to_theirs(ours), dict(published), atol=0, rtol=0)


def test_an_unknown_weight_or_an_incomplete_qkv_keeps_its_name():
    weights = {"bert.adapter.weight": torch.ones(1), "bert.encoder.layer.0.attention.self.query.bias": torch.ones(2)}
    assert NAMES.to_ours(weights).keys() == NAMES.to_theirs(weights).keys() == weights.keys()


def test_a_bert_that_lacks_a_weight_is_refused(tmp_path):
    saved_bert(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["bert.encoder.layer.0.output.dense.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"lacks these weights.*blocks\.0\.mlp\.down\.weight"):
        new_network(ModelConfig(bert=str(tmp_path)))
