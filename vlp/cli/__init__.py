"""The `vlp` command. Each subcommand is a module with `main(arguments)`, imported only when it is asked for."""

import logging
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from vlp.data.shards.redact import redacted_arguments, without_credentials
from vlp.errors import UserError
from vlp.version import __version__

COMMANDS = {
    "shard": "write captioned images as WebDataset shards",
    "download": "fetch the images of a Conceptual Captions file into shards",
    "check": "read shards, and report what they hold and every fault",
    "fetch": "download a preset's pretrained weights, for nodes with no network",
    "pretrain": "pretrain the model on shards",
    "finetune": "adapt a model to a task",
    "evaluate": "score a saved model on a data set",
    "caption": "describe images and clips",
    "answer": "answer questions about images",
    "events": "say what happens when in long videos",
    "ground": "find a box for each phrase of a sentence",
    "regions": "list an image's regions, or name a box",
    "explain": "show where a model finds each word",
    "search": "find images and clips in a folder by a sentence",
    "serve": "try a model in the browser, or through JSON",
    "score": "score any system's results file",
    "compare": "set runs side by side, with a paired test",
    "job": "within a Slurm batch script, run a recipe on all of the job's nodes",
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Results go to standard output and logs to standard error; a user's mistake is one line."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    _log_to_stderr()
    _hide_credentials(arguments)
    try:
        _dispatch(arguments)
    except BrokenPipeError:  # as in `vlp caption ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        sys.exit(f"error: {' '.join(without_credentials(str(error), arguments).split())}")
    except KeyboardInterrupt:
        sys.exit(130)


def _dispatch(arguments: list[str]) -> None:
    # Launchers put this before a script's own arguments. The environment says the same.
    arguments = [word for word in arguments if not word.startswith(("--local_rank=", "--local-rank="))]
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        listing = "\n".join(f"  {command:<10}{summary}" for command, summary in COMMANDS.items())
        print(f"usage: vlp COMMAND [--help] ...\n\n{listing}")
    elif name == "--version":
        print(__version__)
    elif name in COMMANDS:
        import_module(f"vlp.cli.{name}").main(arguments[1:])
    else:
        raise UserError(f"there is no command {name!r}; choose one of {', '.join(COMMANDS)}")


def _hide_credentials(arguments: list[str]) -> None:
    """Keep credentials out of tracebacks, and from libraries that record the command line, as Weights & Biases does."""

    def print_traceback(_kind: object, error: BaseException, _frames: object) -> None:
        sys.stderr.write(without_credentials("".join(traceback.format_exception(error)), arguments))

    sys.excepthook = print_traceback
    sys.argv[1:] = redacted_arguments(sys.argv[1:])


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return without_credentials(super().format(record))


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter())
    log = logging.getLogger("vlp")
    log.handlers = [handler]
    log.setLevel(logging.INFO)
