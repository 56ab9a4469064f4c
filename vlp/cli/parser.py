"""The parser of the commands that have a handful of flags."""

import argparse
from typing import NoReturn

from vlp.errors import UserError


class Parser(argparse.ArgumentParser):
    """Reports a wrong flag in one line, like every other mistake."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


def positive(text: str) -> int:
    """The type of a flag that counts something."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)
