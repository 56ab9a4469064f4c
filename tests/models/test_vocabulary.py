"""A model with a lossless vocabulary keeps what its BERT knew, and writes its captions as they were written."""

import csv
from functools import partial

import pytest
import torch
import transformers
from helpers import SMALL_MODEL, history, rewound
from PIL import Image

import vlp
from vlp.cli.settings import parse
from vlp.data.batch import pack
from vlp.data.text.sequences import TokenSequence
from vlp.models.build import new_network
from vlp.models.config import ModelConfig
from vlp.recipes import coco
from vlp.train import setup

TOKENS = ["[PAD]", "[unused0]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "a", "cafe", "dog", "##s", "ᄒ", "##ᅡ"]
CAPTIONS = {"red": 'A "Café".\nDogs, .5 kg', "blue": "黑狗。"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    torch.manual_seed(0)
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(TOKENS), **sizes))
    torch.nn.init.normal_(model.cls.predictions.bias, std=0.1)
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab={token: number for number, token in enumerate(TOKENS)}).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def finetune(vlp_command, tmp_path):
    for colour in CAPTIONS:
        Image.new("RGB", (32, 32), colour).save(tmp_path / f"{colour}.png")
    with (tmp_path / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file", "caption"), *((f"{name}.png", text) for name, text in CAPTIONS.items())])
    data = [f"--data.annotations={tmp_path / 'captions.csv'}", "--data.hold_out=0", "--train.batch_size=2"]
    return partial(vlp_command, "finetune", "coco", *SMALL_MODEL, *data, "--output", tmp_path / "run")


@torch.no_grad()
def test_the_model_computes_what_it_did_with_the_published_vocabulary(bert):
    text, logits = "A Café. DOGS", []
    for lossless in (False, True):
        network, tokenizer = new_network(ModelConfig(bert=bert, lossless=lossless), texts=[text])
        tokens = [tokenizer.specials.start, *tokenizer.encode(text), tokenizer.specials.mask, tokenizer.specials.end]
        packed = pack([[TokenSequence(tokens, tokens, True)]])
        hidden = network.eval().hidden_states(network.empty_prefix(1, torch.device("cpu")), packed)
        logits.append(network.lm_head(hidden[: len(tokens)])[:, tokens])
    assert tokenizer.decode(tokens) == text
    torch.testing.assert_close(*logits)


def test_a_token_for_several_starts_from_their_mean_and_new_characters_differ(bert):
    published = new_network(ModelConfig(bert=bert))[0].language_model.token_embedding.weight
    network, tokenizer = new_network(ModelConfig(bert=bert, lossless=True), texts=["하 黑狗"])
    syllable, _, black, dog = network.language_model.token_embedding.weight[tokenizer.encode("하 黑狗")]
    torch.testing.assert_close(syllable, published[-2:].mean(dim=0))
    assert not torch.equal(black, dog)


@pytest.mark.parametrize("start", ["scratch", "bert"])
def test_captions_learned_by_heart_come_back_exactly(finetune, vlp_command, bert, tmp_path, start):
    model = [f"--model.bert={bert}", "--model.lossless=true"] if start == "bert" else []
    training = ["--train.steps=60", "--train.learning_rate=0.01", "--limit_words=true", "--decoding.max_length=30"]
    finetune(*model, *training)
    captions = vlp.load(tmp_path / "run").caption([tmp_path / f"{colour}.png" for colour in CAPTIONS])
    assert [caption.text for caption in captions] == list(CAPTIONS.values())
    printed = vlp_command("caption", tmp_path / "red.png", "--model", tmp_path / "run").out
    assert printed == f'{tmp_path / "red.png"}\tA "Café". Dogs, .5 kg\n'


def test_unknown_tokens_stop_a_new_run_but_not_one_that_has_begun(finetune, bert, tmp_path, monkeypatch):
    short = ["--train.steps=2", "--train.save_every=1", "--train.log_every=1"]
    assert "add --model.lossless true" in finetune(f"--model.bert={bert}", *short, fails=True)
    assert not (tmp_path / "run" / "checkpoints").exists()
    with monkeypatch.context() as unchecked:
        unchecked.setattr(setup, "check_coverage", lambda *arguments: None)
        finetune(f"--model.bert={bert}", *short)
    rewound(tmp_path / "run", tmp_path / "half", 1)
    assert "Resuming after step 1" in finetune(f"--model.bert={bert}", *short, "--output", tmp_path / "half").err
    assert history(tmp_path / "half") == history(tmp_path / "run")
    assert "no --init" in finetune("--init", tmp_path / "run", "--output", tmp_path / "next", fails=True)


@pytest.mark.parametrize("preset", ["small", "base", "large"])
def test_the_presets_ask_for_a_lossless_vocabulary(preset):
    assert parse(coco.Config, "coco", "vlp", ["--config", preset]).model.lossless
