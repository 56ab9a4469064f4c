"""Penn Treebank tokenisation as the COCO caption benchmark does it: lower case, with punctuation removed."""

import re
from collections.abc import Iterator
from functools import lru_cache

from vlp.metrics.ptb_rules import FUSED, RULES
from vlp.metrics.unspaced import has_unspaced_script, split_characters

# The benchmark lists brackets too, but in capitals, and looks for them after lower-casing. So they stay.
PUNCTUATION = frozenset({"", "'", "''", "`", "``", ".", "?", "!", ",", ":", ";", "-", "--", "..."})

# A rule can look past a space in "1 1/2", "No. 5", "plan B. The", ". . .", "<a b>" and a final "B.".
_CROSSES_A_SPACE = re.compile(r"[\d.)<](?:\s+[\d.A-Z]|(?<=<)|(?<=[A-Z]\.)\s*$)")


def tokenize(caption: str) -> str:
    """Return the caption's tokens, joined by single spaces. A space inside a token becomes a no-break space.

    In a script that is written without spaces, such as Chinese or Thai, each character is a token.
    """
    if has_unspaced_script(caption):
        return " ".join(split_characters(caption, lambda text: _spaced_tokens(text).split(" ")))
    return _spaced_tokens(caption)


def _spaced_tokens(caption: str) -> str:
    """Tokenise text that has spaces. That is done word by word, with a cache, unless a rule may look past a space."""
    if _CROSSES_A_SPACE.search(caption):
        return _tokens(" ".join(caption.splitlines()) + "\n")
    return " ".join(filter(None, map(_word_tokens, caption.split())))


@lru_cache(maxsize=1 << 17)
def _word_tokens(word: str) -> str:
    if word.isascii() and word.isalpha() and word.lower() not in FUSED:
        return word.lower()
    return _tokens(word + " ")


def _tokens(text: str) -> str:
    tokens = (token.lower().replace(" ", "\xa0").replace("\xad", "") for token in _scan(text))
    return " ".join(token for token in tokens if token not in PUNCTUATION)


def _scan(text: str) -> Iterator[str]:
    """Yield the text's tokens. At each position the rule with the longest match wins."""
    position = 0
    while position < len(text):
        rules = () if text[position].isspace() else RULES
        found = [(match, rule) for rule in rules if (match := rule.match(text, position))]
        if found:
            match, rule = max(found, key=lambda pair: pair[0].end())
            yield rule.spell(match[1])
            position = match.end(1)
        else:  # This is a space, or a character that is dropped, such as an emoji.
            position += 1
