"""Text to tokens and back."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import decoders, models

from vlp.data.text.cleaning import CJK, MAX_CHARACTERS, clean, rejoin, tidy
from vlp.data.text.lossless import as_bytes, scratch_vocabulary
from vlp.errors import UserError

ABSENT = -1  # This stands for a special token that a vocabulary lacks. A causal model's has no mask and no unknown.

_HARD_TEXT = "Müller's “K9”,\n.5  kg 黑狗 🦖"  # A vocabulary that gives this back is taken to be lossless.
_WORD = re.compile(r"(?<!\S)\w+")
_UNSPACED = re.compile(f"[{CJK}]")


@dataclass(frozen=True)
class SpecialTokens:
    start: int
    end: int
    mask: int = ABSENT
    unknown: int = ABSENT


class Tokenizer:
    """A `tokenizers` vocabulary with its special tokens.

    A lossless one gives a caption back as it was written. Any other reads it on one line, and what it decodes is made
    readable by rules.
    """

    def __init__(self, serialized: str, specials: SpecialTokens) -> None:
        self.serialized, self.specials = serialized, specials
        self.backend = tokenizers.Tokenizer.from_str(serialized)
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.encode_special_tokens = True  # A "[SEP]" in a caption is text.
        is_wordpiece = isinstance(self.backend.model, models.WordPiece)
        self.is_bert_wordpiece = is_wordpiece and bool(self.backend.model.continuing_subword_prefix)
        self._is_ours = is_wordpiece and not self.is_bert_wordpiece  # It was made by `lossless.py`.
        if self.is_bert_wordpiece:
            self.backend.decoder = decoders.WordPiece(cleanup=False)
        self.lossless = (
            not self.is_bert_wordpiece and self.backend.decode(self.encode(_HARD_TEXT)).strip() == _HARD_TEXT
        )

    @classmethod
    def from_transformers(cls, tokenizer: Any) -> "Tokenizer":
        ids = (tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.mask_token_id, tokenizer.unk_token_id)
        specials = SpecialTokens(*(ABSENT if token is None else token for token in ids))
        return cls(tokenizer.backend_tokenizer.to_str(), specials)

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> "Tokenizer":
        """Return a vocabulary with a token for each common word of `texts`. Any other text is spelt out in bytes."""
        return cls.from_lossless(scratch_vocabulary(texts))

    @classmethod
    def from_lossless(cls, vocabulary: tokenizers.Tokenizer) -> "Tokenizer":
        return cls(vocabulary.to_str(), SpecialTokens(start=0, end=1, mask=2, unknown=3))

    def __len__(self) -> int:
        return self.backend.get_vocab_size()

    def encode(self, text: str) -> list[int]:
        # A lone surrogate, which JSON allows, would make the tokenizer raise.
        return self.backend.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids

    def caption(self, text: str) -> list[int]:
        """Return the tokens of a raw caption, which is cleaned first."""
        return self.encode(tidy(text) if self.lossless else clean(text[:MAX_CHARACTERS]))

    def word(self, word: str) -> list[int]:
        """Return the tokens that a word has in the middle of a caption, where a full stop has no space before it."""
        return self.caption(f"a {self.familiar(word)}")[len(self.encode("a")) :]

    def phrase(self, phrase: str) -> list[int]:
        """Return the tokens with which the model would write a phrase after other words."""
        if not self.lossless:
            return self.encode(phrase)
        before = "a." if _UNSPACED.match(phrase) else "a "  # Chinese and Japanese have no space before a word.
        return self.encode(before + phrase)[len(self.encode(before.rstrip())) :]

    def encode_known(self, text: str) -> list[int]:
        """Return the tokens of a text that the model is to write, or raise if the vocabulary cannot spell it."""
        if not (tokens := self.encode(self.familiar(text))) or self.specials.unknown in tokens:
            raise UserError(f"this model's vocabulary cannot spell {text!r}")
        return tokens

    def familiar(self, text: str) -> str:
        """Return a user's text with each word that has no token of its own in a case that has one.

        A model that learned only "red" then understands "Red". A published vocabulary gets the text as it is.
        """
        return _WORD.sub(lambda word: self._familiar_word(word[0]), text) if self._is_ours else text

    def caseless(self, text: str) -> str:
        """Return `familiar` text that is the same whatever capitals it was typed with, for a question."""
        return self.familiar(text.lower()) if self._is_ours else text

    def _familiar_word(self, word: str) -> str:
        spellings = (word, word.lower(), word.capitalize(), word.upper())
        known = (spelling for spelling in spellings if self.backend.token_to_id(as_bytes(f" {spelling}")) is not None)
        return next(known, word)

    def decode(self, tokens: Sequence[int]) -> str:
        text = self.backend.decode(list(tokens))
        if self.lossless:
            return text.strip()
        text = " ".join(text.split())
        return rejoin(text.removeprefix("##")) if self.is_bert_wordpiece else text

    def unwritable(self, vocabulary: int) -> list[int]:
        """Return the tokens that decoding must never emit. A model's `vocabulary` may be larger than this one."""
        added = [token for token, entry in self.backend.get_added_tokens_decoder().items() if entry.special]
        # The start token is among those if it is special. A chat model's is the colon before its reply, which is not.
        never = {*added, self.specials.mask, self.specials.unknown, *range(len(self), vocabulary)}
        return sorted(never - {self.specials.end, ABSENT})
