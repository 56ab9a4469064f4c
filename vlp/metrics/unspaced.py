"""Scripts that put no spaces between words, in which the metrics count characters instead."""

import unicodedata
from collections.abc import Callable

import regex

# Unicode's line-breaking class SA holds Thai, Lao, Khmer, Burmese and the Tai scripts. The marks at the end lengthen
# or voice a kana, and belong to no one script. Korean has spaces.
_SCRIPTS = (
    r"\p{Script=Han}\p{Script=Hiragana}\p{Script=Katakana}\p{Script=Bopomofo}\p{Script=Yi}\p{Script=Tibetan}"
    r"\p{Script=Javanese}\p{Script=Balinese}\p{Line_Break=SA}\u3006\u3099\u309a\u30fc\uff70\uff9e\uff9f"
)
_CHARACTER = regex.compile(rf"([[{_SCRIPTS}]&&[\p{{L}}\p{{M}}\p{{Nl}}]])", regex.VERSION1)
_PUNCTUATION = regex.compile(r"[\p{P}--[\x00-\x7f’]]", regex.VERSION1)
_OTHER_WIDTH = regex.compile(r"[\uff01-\uff9f]+")


def has_unspaced_script(text: str) -> bool:
    return not text.isascii() and _CHARACTER.search(text) is not None


def split_characters(text: str, split_rest: Callable[[str], list[str]] = str.split) -> list[str]:
    """Return each character of an unspaced script alone, and what `split_rest` makes of the text between them.

    Those scripts' punctuation is dropped, and full-width letters and half-width kana take their usual forms.
    """
    if not has_unspaced_script(text):
        return split_rest(text)
    text = text.replace("\uff0e", ".")  # A full-width decimal point is part of its number.
    text = _PUNCTUATION.sub(" ", text)
    text = _OTHER_WIDTH.sub(lambda run: unicodedata.normalize("NFKC", run[0]), text)
    tokens = []
    for place, part in enumerate(_CHARACTER.split(unicodedata.normalize("NFC", text))):
        is_character = place % 2 == 1
        if is_character:
            tokens.append(part)
        elif part:
            tokens += filter(None, split_rest(part))
    return tokens
