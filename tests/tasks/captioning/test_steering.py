"""Constraints, prefixes and several captions. The models are untrained, so only the search can make them obey."""

import itertools
import json
import re
from dataclasses import replace
from random import Random

import pytest
import torch
from helpers import captions_as_text, new_model

from vlp.data.shapes.samples import Shapes
from vlp.errors import UserError
from vlp.models.build import new_network
from vlp.models.config import ModelConfig

IMAGES = [sample.media for sample in Shapes("test", 3)]


def holds(text, word):
    return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE))


@pytest.fixture(scope="module")
def model():
    return new_model()


@pytest.fixture(scope="module")
def wordpiece(model):
    network, tokenizer = new_network(ModelConfig(bert="sentence-transformers/all-MiniLM-L6-v2", image_size=32))
    network.lm_head.limit_to([tokenizer.specials.end, *tokenizer.encode("a dog dogs runs on the grass - t shirt")])
    return replace(model, network=network.eval(), tokenizer=tokenizer)


@pytest.mark.parametrize("seed", range(12))
def test_constraints_hold_in_every_caption(model, seed):
    random = Random(seed)
    include = random.sample(["red", "top left", "zebra", "Été", "cross"], random.randint(0, 3))
    usual = {word for caption in model.caption(IMAGES) for word in re.findall(r"\w+", caption.text)}
    exclude = [word for word in usual if not any(kept.lower().startswith(word) or word in kept for kept in include)]
    options = {"beam_size": random.randint(1, 3), "no_repeat_ngram": seed % 3, "min_length": seed % 4}
    for captions in model.captions(IMAGES, 1 + seed % 2, include=include, exclude=exclude, max_length=18, **options):
        for caption in captions:
            assert all(holds(caption.text, word) for word in include)
            assert not any(holds(caption.text, word) for word in exclude)
            assert 0 < caption.confidence < 1


def test_words_of_several_tokens_that_the_model_never_writes(wordpiece):
    include = ["Okapi", "t-shirt", "café"]
    for caption in wordpiece.caption(IMAGES, include=include, exclude=["DOG", "the grass"], max_length=9):
        assert all(word in caption.text for word in include)
        assert not holds(caption.text, "dog")
    with pytest.raises(UserError, match="cannot spell '🦖'"):
        wordpiece.caption(IMAGES, include="🦖")


def test_with_enough_beams_it_finds_the_best_sentence_that_obeys():
    model, words = new_model(), ["red", "blue", "cross"]
    tokens, end = [model.tokenizer.encode(word)[0] for word in words], model.vocabulary.end
    model.network.lm_head.limit_to([end, *tokens])
    sentences = [list(choice) for length in (1, 2, 3) for choice in itertools.product(tokens, repeat=length)]
    texts = list(map(model.tokenizer.decode, sentences))
    allowed = [n for n, text in enumerate(texts) if "cross" in text and "blue cross" not in text]
    with torch.no_grad():
        visual = model.see(model.image_processor(IMAGES[0]))
        costs = {n: model.network(visual, captions_as_text([[[*sentences[n], end][:3]]])).sum() for n in allowed}
    (caption,) = model.caption(IMAGES[0], include="cross", exclude="blue cross", max_length=3, beam_size=30)
    assert caption.text == texts[min(costs, key=costs.get)]


@pytest.mark.parametrize("more", [{}, {"sample": True}, {"include": "square"}])
def test_a_prefix_is_kept_as_typed(model, more):
    captions = model.caption(IMAGES, prefix=" A Photo  of", **more)
    assert all(caption.text.startswith("A Photo of") for caption in captions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": "red", "exclude": "Red"}, "without an excluded word"),
        ({"prefix": "a red", "exclude": "red"}, "without an excluded word"),
        (
            {"include": ["red", "green", "blue", "circle", "square", "cross", "top", "left", "large"]},
            "raise max_length",
        ),
        ({"include": "red", "sample": True}, "not in sampling"),
        ({"style": "gothic"}, "has not learned the style"),
        ({"prefix": "red " * 250}, "max_length must be at most"),
    ],
)
def test_what_cannot_be_done_is_refused(model, options, message):
    with pytest.raises(UserError, match=message):
        model.caption(IMAGES, **options)


def test_several_captions_differ_more_than_beams_do(vlp_command, saved_model, tmp_path):
    IMAGES[0].save(tmp_path / "a.png")
    caption = ["caption", tmp_path / "a.png", "--model", saved_model, "--json", "--min_length=8"]
    out = vlp_command(*caption, "--count=5").out
    texts = [json.loads(line)["caption"] for line in out.splitlines()]
    assert len(set(texts)) == 5
    assert texts[0] == json.loads(vlp_command(*caption).out)["caption"]

    (tmp_path / "several.jsonl").write_text(out)
    (tmp_path / "beams.jsonl").write_text(vlp_command(*caption, "--count=5", "--exclude", "qq,zz", "jj").out)
    several, beams = (
        json.loads(vlp_command("score", "diversity", tmp_path / name, "--json").out)
        for name in ("several.jsonl", "beams.jsonl")
    )
    assert several["distinct-2"] > beams["distinct-2"]
