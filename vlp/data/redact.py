"""Shard names as they may be shown: with anything that could be a credential taken out."""

import re

HIDDEN = "***"

_SEPARATOR = re.compile(r"::(?![^\[\]]*\])")  # but not within an IPv6 address
# Any word of a command could be a secret, so only the shard's place and these are shown.
_HARMLESS = re.compile(r"cat|curl|wget|aws|s3|cp|gsutil|gcloud|storage|rclone|s5cmd|-[sSfLqO]*-?")
_PLACE = re.compile(r"""(['"]?(?:\w+://)?)([^?#]*@)?([^?#]*?\.tar['"]?)([?#].*)?""", re.IGNORECASE)
_URL = re.compile(r"(\w+://)([^?#]*@)?([^?#]*)([?#].*)?", re.DOTALL)


def parts_of(pattern: str) -> list[str]:
    return _SEPARATOR.split(pattern)


def is_remote(name: str) -> bool:
    return bool(name.startswith("pipe:") or _URL.match(name))


def redacted(pattern: str) -> str:
    return "::".join(map(_redacted, parts_of(pattern)))


def scrubbed(message: str, name: str) -> str:
    """What another program said about the shard `name`, without the words that its shown name hides."""
    words = set(re.findall(r"\w+", name)) - set(re.findall(r"\w+", _redacted(name)))
    message = re.sub(r"\w+://\S+", lambda url: _redacted(url[0]), message)
    return re.sub(r"\w+", lambda word: HIDDEN if word[0] in words else word[0], message)


def _redacted(name: str) -> str:
    if name.startswith("pipe:"):
        return "pipe:" + " ".join(map(_word, name.removeprefix("pipe:").split()))
    return _without_secrets(url) if (url := _URL.fullmatch(name)) else name


def _word(word: str) -> str:
    if (place := _PLACE.fullmatch(word)) and "=" not in place[3]:
        return _without_secrets(place)
    return word if _HARMLESS.fullmatch(word) else HIDDEN


def _without_secrets(place: re.Match[str]) -> str:
    scheme, user, rest, query = place.groups()
    return scheme + (f"{HIDDEN}@" if user else "") + rest + (f"?{HIDDEN}" if query else "")
