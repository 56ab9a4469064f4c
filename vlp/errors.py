"""The errors that a user can mend."""

from collections.abc import Iterable


class UserError(Exception):
    """A mistake in a flag or a file. The message is one line that names it and the remedy."""


class BadSample(UserError):
    """One unreadable image, clip or record. A job over many names it and goes on with the rest."""


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few of `names` and how many more there are, for a message."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more
