"""`run_recipe` makes a command of a recipe that is defined outside this package."""

import sys
from collections.abc import Sequence
from pathlib import Path

from vlp.cli import run_command
from vlp.cli.settings import parse
from vlp.recipes.finetune import FinetuneConfig, Recipe, finetune


def run_recipe(
    recipe: Recipe, config_class: type[FinetuneConfig], arguments: Sequence[str] | None = None, presets: str = "coco"
) -> None:
    """Run a recipe as `vlp finetune` runs its own, with the same log, one-line errors and exit statuses.

    Args:
        config_class: Its fields become the flags.
        arguments: The flags. By default they are those of this process.
        presets: The built-in recipe whose presets `--config` chooses from.
    """
    program = Path(sys.argv[0]).name
    run_command(lambda flags: finetune(recipe, parse(config_class, presets, program, flags)), arguments)
