"""Vocabularies that give any text back as it was written: one from scratch, and one derived from a BERT's.

Both are WordPiece over bytes. A word takes the longest tokens that fit, the space before it is part of its first token,
and each byte is a token too, so nothing is unknown. The `tokenizers` library alone encodes and decodes them.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from vlp.data.text.cleaning import CJK, tidy

_SPECIAL_NAMES = ("[CLS]", "[SEP]", "[MASK]", "[UNK]")  # These are the first tokens: start, end, mask and unknown.

Sources = dict[str, list[int]]  # This gives, for the text of each new token, the published tokens that it stands for.

_MOST_FROM_TEXTS = 4000  # The training texts add at most this many tokens.
_CAPITALISED = 8000  # This many of a published vocabulary's commonest words also get a token with a capital.
_LONGEST_WORD = 24  # A longer run of letters is split, since the search for tokens is quadratic in its length.
_LETTER = rf"[\p{{L}}\p{{M}}\p{{N}}&&[^{CJK}]]"
_WORDS = pre_tokenizers.Split(tokenizers.Regex(rf" ?(?:{_LETTER}{{1,{_LONGEST_WORD}}}|\S)|\s"), "isolated")
_STANDS_ALONE = re.compile(rf"[\W_{CJK}]")  # BERT takes each of these as a word, with or without a space before it.
_UNUSED = re.compile(r"\[unused\d+\]")

as_bytes = normalizers.ByteLevel().normalize_str  # This spells a text as a vocabulary does, with a letter for a byte.


def scratch_vocabulary(texts: Iterable[str]) -> tokenizers.Tokenizer:
    """Return a vocabulary with a token for each common word and character of `texts`."""
    counts = _word_counts(texts)
    for word, count in list(counts.items()):
        if len(word) > 1 and not word.isascii():
            counts.update(dict.fromkeys(word, count))
    common = (piece for piece, count in counts.most_common() if count > 1 and len(piece.encode()) > 1)
    return _vocabulary(islice(common, _MOST_FROM_TEXTS))


def derived_vocabulary(
    published: tokenizers.Tokenizer, texts: Iterable[str]
) -> tuple[tokenizers.Tokenizer, dict[int, list[int]]]:
    """Return a vocabulary with the tokens of a `published` WordPiece one, and their other spellings in `texts`.

    Also return the published tokens that each new token stands for: " Müller" stands for "muller". Special tokens, and
    characters that the published vocabulary lacks, stand for none.
    """
    sources = _usual_spellings(published)
    most = len(sources) + _MOST_FROM_TEXTS
    for word, _ in _word_counts(texts).most_common():
        if len(sources) >= most:
            break
        for piece, tokens in _spellings_in(word, published):
            sources.setdefault(piece, tokens)
    vocabulary = _vocabulary(sources)
    ids = vocabulary.get_vocab()
    return vocabulary, {ids[as_bytes(piece)]: tokens for piece, tokens in sources.items() if tokens}


def _usual_spellings(published: tokenizers.Tokenizer) -> Sources:
    """Return each published token as running text has it, and the commonest words with a capital too."""
    special = published.get_added_tokens_decoder()
    continuation = published.model.continuing_subword_prefix
    words: Sources = {}
    endings: Sources = {}
    for piece, token in sorted(published.get_vocab().items(), key=lambda entry: entry[1]):
        if token in special or _UNUSED.fullmatch(piece):
            continue
        if ending := piece.startswith(continuation) and piece.removeprefix(continuation):
            endings[ending] = [token]
        else:
            words[piece] = [token]
    commonest = list(filter(str.islower, words))[:_CAPITALISED]  # A BERT lists its letters, and then words by count.
    return {
        **{f" {word.capitalize()}": words[word] for word in commonest},
        **{letter.upper(): tokens for letter, tokens in endings.items() if len(letter) == 1},
        **endings,
        **{word: tokens for word, tokens in words.items() if _STANDS_ALONE.fullmatch(word)},
        **{f" {word}": tokens for word, tokens in words.items()},
    }


def _spellings_in(word: str, published: tokenizers.Tokenizer) -> Iterator[tuple[str, list[int]]]:
    """Yield the pieces that `published` cuts a word into, as the word spells them, each with its published tokens."""
    encoding = published.encode(word, add_special_tokens=False)
    if published.model.unk_token in encoding.tokens:
        yield from ((character, []) for character in word)
        return
    by_span = defaultdict(list)  # An uncased BERT has several tokens for one Korean syllable.
    for span, token in zip(encoding.offsets, encoding.ids, strict=True):
        by_span[span].append(token)
    for number, ((start, end), tokens) in enumerate(by_span.items()):
        yield word[start if number else 0 : end], tokens


def _word_counts(texts: Iterable[str]) -> Counter[str]:
    """Count the words and punctuation marks of `texts`, each with the space before it if it has one."""
    spaced = (f" {tidy(text)}".encode(errors="replace").decode() for text in texts)
    return Counter(word for text in spaced for word, _ in _WORDS.pre_tokenize_str(text))


def _vocabulary(pieces: Iterable[str]) -> tokenizers.Tokenizer:
    """Return the vocabulary of the special tokens, the 256 bytes and these pieces of text."""
    names = dict.fromkeys(
        [*_SPECIAL_NAMES, *sorted(pre_tokenizers.ByteLevel.alphabet()), *sorted(map(as_bytes, pieces))]
    )
    model = models.WordPiece(
        {name: token for token, name in enumerate(names)},
        continuing_subword_prefix="",
        max_input_chars_per_word=1 + 4 * _LONGEST_WORD,  # A word has a space, and at most four bytes a letter.
    )
    vocabulary = tokenizers.Tokenizer(model)
    vocabulary.normalizer = normalizers.Prepend(" ")  # So a text's first word has the same tokens as any other.
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary.pre_tokenizer = pre_tokenizers.Sequence([_WORDS, to_bytes])
    vocabulary.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
    vocabulary.add_special_tokens(list(_SPECIAL_NAMES))
    return vocabulary
