"""Counting what a vocabulary loses of the training texts, before a new run's first step."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

from vlp.data.text.cleaning import tidy
from vlp.data.text.tokenizer import Tokenizer
from vlp.errors import UserError

log = logging.getLogger(__name__)

MAX_UNKNOWN_SHARE = 0.01


def check_coverage(tokenizer: Tokenizer, texts: Iterable[str], name: str, remedy: str) -> None:
    """Say what the vocabulary of the model `name` loses of `texts`, and raise if too many of their tokens are unknown.

    `remedy` says how to get a vocabulary that loses nothing. For one that is lossless already, `texts` is not read.
    """
    if tokenizer.lossless:
        return
    losses: Counter[str] = Counter()
    checked = changed = all_tokens = unknown_tokens = 0
    for text in map(tidy, texts):
        tokens = tokenizer.caption(text)
        unknown = tokens.count(tokenizer.specials.unknown)
        checked += 1
        all_tokens += len(tokens)
        unknown_tokens += unknown
        if (returned := tokenizer.decode(tokens)) != text:
            changed += 1
            losses.update(["unknown characters"] if unknown else _kinds_of_loss(text, returned))
    if unknown_tokens > MAX_UNKNOWN_SHARE * all_tokens:
        raise UserError(
            f"{unknown_tokens / all_tokens:.1%} of the tokens in {checked:,} training texts are unknown to the "
            f"vocabulary of {name}, and the model could never write them; {remedy}"
        )
    if changed:
        kinds = ", ".join(f"{kind} in {count:,}" for kind, count in losses.most_common())
        counts = f"{changed:,} of the {checked:,} training texts that were checked"
        log.warning("The vocabulary of %s changes %s. It loses %s; %s", name, counts, kinds, remedy)


def _kinds_of_loss(text: str, returned: str) -> Iterator[str]:
    """Yield each way in which a text came back from its tokens changed."""
    if sum(map(str.isupper, returned)) < sum(map(str.isupper, text)):
        yield "capitals"
    if _accents(returned) < _accents(text):
        yield "accents"
    if returned.count("\n") < text.count("\n"):
        yield "line breaks"
    if _bare(returned) != _bare(text):
        yield "spacing or other characters"


def _accents(text: str) -> int:
    return sum(map(_is_accent, unicodedata.normalize("NFD", text)))


def _bare(text: str) -> str:
    """Return a text without its capitals, accents and line breaks."""
    decomposed = unicodedata.normalize("NFD", text.lower().replace("\n", " "))
    return "".join(character for character in decomposed if not _is_accent(character))


def _is_accent(character: str) -> bool:
    return unicodedata.category(character) == "Mn"
