"""Text to tokens and back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from vlp.data.text.cleaning import clean, rejoin
from vlp.errors import UserError

MAX_CHARACTERS = 100_000  # This fills any model's positions many times over, and spares tokenising a whole book.
ABSENT = -1  # This stands for a special token that a vocabulary lacks. A causal model's has no mask and no unknown.
_MOST_WORDS = 4000  # A vocabulary that is made from the training texts has at most this many whole words.


@dataclass(frozen=True)
class SpecialTokens:
    start: int
    end: int
    mask: int = ABSENT
    unknown: int = ABSENT


class Tokenizer:
    def __init__(self, serialized: str, specials: SpecialTokens) -> None:
        self.serialized, self.specials = serialized, specials
        self._backend = tokenizers.Tokenizer.from_str(serialized)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True  # A "[SEP]" in a caption is text.
        if isinstance(self._backend.model, models.WordPiece):
            self._backend.decoder = decoders.WordPiece(cleanup=False)

    @classmethod
    def from_transformers(cls, tokenizer: Any) -> "Tokenizer":
        ids = (tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.mask_token_id, tokenizer.unk_token_id)
        specials = SpecialTokens(*(ABSENT if token is None else token for token in ids))
        return cls(tokenizer.backend_tokenizer.to_str(), specials)

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> "Tokenizer":
        """Return a vocabulary with a token for each common word of `texts`. Any other text is spelt out in bytes."""
        names = ["[CLS]", "[SEP]", "[MASK]", "[UNK]"]
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=True)
        cleaned = (clean(text[:MAX_CHARACTERS]).lower().encode(errors="replace").decode() for text in texts)
        counts = Counter(word for text in cleaned for word, _ in splitter.pre_tokenize_str(text) if len(word) > 1)
        words = sorted(word for word, count in counts.most_common(_MOST_WORDS) if count > 1)
        pieces = [*names, *sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
        ids = {piece: number for number, piece in enumerate(pieces)}
        backend = tokenizers.Tokenizer(models.BPE(ids, [], ignore_merges=True))
        backend.normalizer = normalizers.Lowercase()
        backend.pre_tokenizer = splitter
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(names)
        return cls(backend.to_str(), SpecialTokens(*range(4)))

    def __len__(self) -> int:
        return self._backend.get_vocab_size()

    def encode(self, text: str) -> list[int]:
        # A lone surrogate, which JSON allows, would make the tokenizer raise.
        return self._backend.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids

    def caption(self, text: str) -> list[int]:
        """Return the tokens of a raw caption, which is cleaned first."""
        return self.encode(clean(text[:MAX_CHARACTERS]))

    def word(self, word: str) -> list[int]:
        """Return the tokens that a word has in the middle of a caption, where a full stop has no space before it."""
        return self.caption(f"a {word}")[len(self.encode("a")) :]

    def encode_known(self, text: str) -> list[int]:
        """Return the tokens of a text that the model is to write, or raise if the vocabulary cannot spell it."""
        if not (tokens := self.encode(text)) or self.specials.unknown in tokens:
            raise UserError(f"this model's vocabulary cannot spell {text!r}")
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        text = " ".join(self._backend.decode(list(tokens)).split())
        return rejoin(text.removeprefix("##")) if isinstance(self._backend.model, models.WordPiece) else text

    def unwritable(self, vocabulary: int) -> list[int]:
        """Return the tokens that decoding must never emit. A model's `vocabulary` may be larger than this one."""
        added = [token for token, entry in self._backend.get_added_tokens_decoder().items() if entry.special]
        # The start token is among those if it is special. A chat model's is the colon before its reply, which is not.
        never = {*added, self.specials.mask, self.specials.unknown, *range(len(self), vocabulary)}
        return sorted(never - {self.specials.end, ABSENT})
