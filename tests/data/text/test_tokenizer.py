import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers

from vlp.data.text.cleaning import tidy
from vlp.data.text.coverage import check_coverage
from vlp.data.text.lossless import derived_vocabulary
from vlp.data.text.tokenizer import SpecialTokens, Tokenizer
from vlp.errors import UserError
from vlp.generation import Constraints
from vlp.models.convert.hub import load_tokenizer

AS_WRITTEN = [
    "D'Arcy's \"X2\" mug for Søren Ångström, with a .25 l t-shirt print.",
    "Size: 2.5 x 2.5 cm.\n\n  - It costs €4,50!\tOr  less",
    "Quel chien ! « Noël\u00a0: où ? »",
    "白い猫が窓辺で寝ている。 한국어 مرحبا नमस्ते 🦖",
    "a [SEP] b <end> ##c " + "𠮷" * 70,
]


def chat_tokenizer():
    """Return a tokenizer like a chat model's: a reply follows a colon, and a normalizer puts a space before it."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.normalizer = normalizers.Prepend(" ")
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<end>", "<image>"])
    return Tokenizer(backend.to_str(), SpecialTokens(start=pieces.index(":"), end=256))


def derived_from(published, texts=()):
    return Tokenizer.from_lossless(derived_vocabulary(published.backend, texts)[0])


@pytest.fixture(scope="module")
def uncased():
    return load_tokenizer("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="module")
def lossless(uncased):
    """Return tokenizers that have seen only the first two texts."""
    seen = AS_WRITTEN[:2] * 2
    return {"scratch": Tokenizer.from_texts(seen), "derived": derived_from(uncased, seen), "chat": chat_tokenizer()}


def test_a_vocabulary_with_no_mask_or_unknown_token_may_write_all_of_its_text():
    chat = chat_tokenizer()
    assert chat.unwritable(260) == [257, 258, 259]
    assert chat.decode(chat.encode_known("At 10:30")) == "At 10:30"


@pytest.mark.parametrize("kind", ["scratch", "derived", "chat"])
def test_captions_come_back_as_they_were_written(lossless, kind):
    tokenizer = lossless[kind]
    never = {*tokenizer.unwritable(len(tokenizer)), tokenizer.specials.end}
    for text in AS_WRITTEN:
        assert tokenizer.decode(tokenizer.caption(text)) == text
        assert never.isdisjoint(tokenizer.caption(text))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text())
def test_the_stored_file_needs_no_code_of_ours_for_any_text(lossless, text):
    for kind in ("scratch", "derived"):
        backend = lossless[kind].backend
        assert backend.decode(backend.encode(text).ids) == text


def test_the_stored_file_opens_in_the_library_alone(lossless):
    plain = tokenizers.Tokenizer.from_str(lossless["derived"].serialized)
    assert plain.decode(lossless["derived"].caption(AS_WRITTEN[1])) == AS_WRITTEN[1]


@pytest.mark.parametrize(
    ("raw", "tidied"),
    [
        (" A dog , which is n't red !\n", "A dog, which isn't red!"),
        ("Photo by <PERSON>.\r\nParis", "Photo by person.\nParis"),
        ("Oh ! A .22 ... why ?", "Oh ! A .22 ... why ?"),
    ],
)
def test_only_a_caption_that_was_tokenised_loses_spaces(raw, tidied):
    assert tidy(raw) == tidied


def test_a_derived_token_stands_for_the_published_token_in_its_place(uncased):
    seen, unseen = 'A FRISBEE hits Müller "Café" sign; 大地', "Two People walk in London, near 3 skateboarders."
    vocabulary, sources = derived_vocabulary(uncased.backend, [seen])
    for text in (seen, unseen):
        assert [sources[token] for token in vocabulary.encode(text).ids] == [[token] for token in uncased.encode(text)]


def test_a_scratch_vocabulary_has_common_words_and_characters():
    tokenizer = Tokenizer.from_texts(["Rote Würfel", "Rote Würfel", "黑狗", "狗黑", "да", "ад"])
    assert [len(tokenizer.encode(text)) for text in ("Rote Würfel", "Rote黑狗", "Roteдад")] == [2, 3, 4]


def test_a_first_release_vocabulary_still_reads_lower_case_on_one_line():
    record = json.loads(chat_tokenizer().serialized) | {"normalizer": {"type": "Lowercase"}}
    tokenizer = Tokenizer(json.dumps(record), SpecialTokens(257, 256))
    assert tokenizer.caption("Quel\nchien !") == tokenizer.encode("quel chien!")
    assert tokenizer.decode(tokenizer.encode("a\nb")) == "a b"


def test_typed_words_take_the_case_that_the_model_learned(uncased):
    tokenizer = Tokenizer.from_texts(["a red dog's TV in Paris S"] * 2)
    assert tokenizer.familiar("A RED dog's tv in paris, Zed") == "a red dog's TV in Paris, Zed"
    assert tokenizer.encode_known("A Red") == tokenizer.encode("a red")
    assert tokenizer.word("Red") == tokenizer.encode("red")
    derived = derived_from(uncased)
    assert (derived.familiar("What Is"), derived.caseless("What Is")) == ("What Is", "what is")
    assert chat_tokenizer().caseless("What Is") == "What Is"


def test_an_included_word_is_spelt_as_in_the_middle_of_a_caption(lossless):
    for tokenizer in lossless.values():
        assert tokenizer.decode(tokenizer.encode("a") + tokenizer.phrase("red mug")) == "a red mug"
        assert tokenizer.decode(tokenizer.encode("白い") + tokenizer.phrase("猫")) == "白い猫"
    constraints = Constraints(lossless["derived"], ["London", "dog"], [])
    assert constraints.as_typed("Dog days in london") == "Dog days in London"


def test_what_a_vocabulary_loses_is_counted(uncased, caplog):
    texts = ["a dog", "A dog", "Müller", "a dog\na cat", "a .5 kg clip", "a 🦖", "a dog " * 50]
    check_coverage(uncased, texts, "BERT", "take another")
    assert caplog.messages == [
        "The vocabulary of BERT changes 5 of the 7 training texts that were checked. It loses capitals in 2, accents "
        "in 1, line breaks in 1, spacing or other characters in 1, unknown characters in 1; take another"
    ]


def test_over_one_unknown_token_in_a_hundred_is_refused(uncased, caplog):
    check_coverage(uncased, ["a dog ."], "BERT", "take another")
    assert not caplog.messages
    check_coverage(uncased, ["dog " * 99, "🦖"], "BERT", "take another")
    with pytest.raises(UserError, match=r"1\.0% of the tokens in 2 training texts are unknown.*take another"):
        check_coverage(uncased, ["dog " * 98, "🦖"], "BERT", "take another")
