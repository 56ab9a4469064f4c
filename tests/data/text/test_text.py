import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlp.data.shapes import WORDS
from vlp.data.text.cleaning import clean
from vlp.data.text.sequences import IGNORE_INDEX, CaptionProcessor, QuestionProcessor
from vlp.data.text.tokenizer import Tokenizer
from vlp.errors import BadSample
from vlp.models.convert.bert import load_tokenizer

SPELLING = Tokenizer.spelling(WORDS)


@pytest.fixture(scope="module")
def wordpiece():
    return load_tokenizer("sentence-transformers/all-MiniLM-L6-v2")


@pytest.mark.parametrize(
    ("raw", "cleaned"),
    [
        ("an angler fishes on a snowy day .", "an angler fishes on a snowy day."),
        ("Photo by <PERSON> <PERSON>.", "Photo by person."),
        ("the dog 's ball , which is n't red", "the dog's ball, which isn't red"),
        ("a .22 rifle\n on  a table", "a .22 rifle on a table"),
    ],
)
def test_captions_are_cleaned(raw, cleaned):
    assert clean(raw) == cleaned


@pytest.mark.parametrize(
    "text",
    [
        "a man in a t-shirt holds the dog's lead.",
        "they don't sell 1,000 hats (or 3.5 coats) for $5, do they?",
        'a sign reads "stop here" at 10:30',
        "the dogs' bowls and a black/white cat",
    ],
)
def test_wordpieces_come_back_readable(wordpiece, text):
    assert wordpiece.decode(wordpiece.encode(text)) == text


def test_special_tokens_in_a_caption_are_text(wordpiece):
    for tokenizer in (wordpiece, SPELLING):
        assert tokenizer.specials.end not in tokenizer.encode("a [SEP] b")


@settings(max_examples=100, derandomize=True)
@given(st.text(st.characters(categories=["Ll", "Lo", "So", "Nd", "Po"])))
def test_the_tiny_vocabulary_spells_any_text(text):
    assert SPELLING.decode(SPELLING.encode(text)) == text


def test_only_a_whole_caption_gets_the_end_token():
    whole, cut = CaptionProcessor(SPELLING, 4)(["a red circle", "a large red circle"], np.random.default_rng(0))
    assert whole.targets == [*SPELLING.encode("a red circle"), SPELLING.specials.end]
    assert cut.targets == SPELLING.encode("a large red circle")
    assert cut.tokens == [SPELLING.specials.start, *cut.targets[:-1]]


def test_a_quarter_of_the_captions_get_blanks_in_words_only():
    caption = "a red circle and a blue square"
    truth = [SPELLING.specials.start, *SPELLING.encode(caption), SPELLING.specials.end]
    sentences = CaptionProcessor(SPELLING, 40, bidirectional_share=0.25)([caption] * 2000, np.random.default_rng(0))
    blanked = [sentence for sentence in sentences if sentence.bidirectional]
    assert len(blanked) / 2000 == pytest.approx(0.25, abs=0.03)
    for tokens, targets, *_ in blanked:
        assert [
            token if target == IGNORE_INDEX else target for token, target in zip(tokens, targets, strict=True)
        ] == truth
        assert targets[0] == targets[-1] == IGNORE_INDEX != max(targets)
    assert np.mean([SPELLING.specials.blank in one.tokens for one in blanked]) == pytest.approx(0.8, abs=0.06)


def test_a_blank_caption_is_a_bad_sample():
    with pytest.raises(BadSample, match="no caption"):
        CaptionProcessor(SPELLING, 40)([" \n"], np.random.default_rng(0))


def test_a_question_is_the_same_with_or_without_its_mark(wordpiece):
    writer = QuestionProcessor(wordpiece, 40, written=True)
    assert writer.prompt("what is it") == writer.prompt("What is it ?") == wordpiece.encode("what is it?")
