import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlp.data.records import CaptionRecord
from vlp.data.text.cleaning import clean
from vlp.data.text.sequences import IGNORE_INDEX
from vlp.data.text.tokenizer import Tokenizer
from vlp.errors import BadSample
from vlp.models.convert.bert import load_tokenizer
from vlp.tasks.captioning.samples import CaptionProcessor
from vlp.tasks.vqa.samples import QuestionProcessor

SMALL = Tokenizer.from_texts(["a large red circle and a blue square"] * 2)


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
    for tokenizer in (wordpiece, SMALL):
        assert tokenizer.specials.end not in tokenizer.encode("a [SEP] b")


@settings(max_examples=100, derandomize=True)
@given(st.text(st.characters(categories=["Ll", "Lo", "So", "Nd", "Po"])))
def test_the_tiny_vocabulary_spells_any_text(text):
    assert SMALL.decode(SMALL.encode(text)) == text


def test_only_a_whole_caption_gets_the_end_token():
    captions = [CaptionRecord("a red circle"), CaptionRecord("a large red circle")]
    whole, cut = CaptionProcessor(SMALL, 4)(captions, np.random.default_rng(0))
    assert whole.targets == [*SMALL.encode("a red circle"), SMALL.specials.end]
    assert cut.targets == SMALL.encode("a large red circle")
    assert cut.tokens == [SMALL.specials.start, *cut.targets[:-1]]


def test_a_quarter_of_the_captions_are_masked_but_never_in_their_special_tokens():
    caption = CaptionRecord("a red circle and a blue square")
    truth = [SMALL.specials.start, *SMALL.encode(caption.text), SMALL.specials.end]
    sequences = CaptionProcessor(SMALL, 40, bidirectional_share=0.25)([caption] * 2000, np.random.default_rng(0))
    masked = [sequence for sequence in sequences if sequence.bidirectional]
    assert len(masked) / 2000 == pytest.approx(0.25, abs=0.03)
    for sequence in masked:
        pairs = zip(sequence.tokens, sequence.targets, strict=True)
        assert [token if target == IGNORE_INDEX else target for token, target in pairs] == truth
        assert sequence.targets[0] == sequence.targets[-1] == IGNORE_INDEX != max(sequence.targets)
    assert np.mean([SMALL.specials.mask in sequence.tokens for sequence in masked]) == pytest.approx(0.8, abs=0.06)


def test_a_blank_caption_is_a_bad_sample():
    with pytest.raises(BadSample, match="no caption"):
        CaptionProcessor(SMALL, 40)([CaptionRecord(" \n")], np.random.default_rng(0))


def test_a_question_is_the_same_with_or_without_its_question_mark(wordpiece):
    processor = QuestionProcessor(wordpiece, True, max_question_tokens=40, max_answer_length=24, max_positions=64)
    expected = [wordpiece.specials.start, *wordpiece.encode("what is it?")]
    assert processor.encode("what is it").tokens == processor.encode("What is it ?").tokens == expected


def test_a_question_is_the_same_in_any_case_with_a_vocabulary_that_keeps_case():
    tokenizer = Tokenizer.from_texts(["What is on TV"] * 2)
    processor = QuestionProcessor(tokenizer, True, max_question_tokens=40, max_answer_length=24, max_positions=64)
    assert processor.encode("what IS on tv").tokens[1:] == tokenizer.encode("What is on TV?")
