"""`vlp pretrain`, which `launch/pretrain.py` also runs."""

from vlp.cli.settings import parse
from vlp.recipes import pretrain


def main(arguments: list[str]) -> None:
    pretrain.pretrain(parse(pretrain.PretrainConfig, "pretrain", "vlp pretrain", arguments))
