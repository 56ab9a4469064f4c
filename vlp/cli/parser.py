"""The parser of the commands that have a handful of flags, and their table of scores."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from vlp.errors import UserError
from vlp.outputs import Recogniser, claim


class Parser(argparse.ArgumentParser):
    """Reports a wrong flag in one line, like every other mistake."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


def positive(text: str | int) -> int:
    """The type of a flag that counts something. jsonargparse also calls it on its own result."""
    if not str(text).isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def claimed_page(flags: argparse.Namespace, default: str, is_ours: Recogniser) -> Path | None:
    """Claim and return the page that a command is to write. With --json and no --output there is none."""
    if flags.json and not flags.output:
        return None
    page = flags.output or Path(default)
    if page.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output must name an .html file, not {page}")
    claim(page, is_ours)
    return page


def print_table(scores: Mapping[str, float], intervals: Mapping[str, tuple[float, float]]) -> None:
    width = max(map(len, scores))
    for name, score in scores.items():
        interval = "  ({:.2f} to {:.2f})".format(*intervals[name]) if name in intervals else ""
        print(f"{name:<{width}}  {score:6.2f}{interval}")
