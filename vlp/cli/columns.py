"""The flags that name a table's columns, for the commands that take no `--data.` settings."""

from argparse import ArgumentParser, Namespace

from vlp.data.annotations.columns import NO_STYLE, Columns


def add_column_flags(parser: ArgumentParser, captions: bool = True) -> None:
    """Add `--file_column`, and `--caption_column` for a command that reads captions."""
    parser.add_argument("--file_column", metavar="NAME", help="in a table, the column that names the files")
    if captions:
        parser.add_argument(
            "--caption_column", metavar="NAME", help="in a table, the column of captions, or several joined by commas"
        )


def chosen_columns(flags: Namespace) -> Columns:
    """Return the columns that the flags name. Only finetuning has a use for styles, so none are read."""
    return Columns(flags.file_column, getattr(flags, "caption_column", None), NO_STYLE, flag_prefix="--")
