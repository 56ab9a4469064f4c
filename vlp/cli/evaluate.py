"""`vlp evaluate`, which `pretrain/zero_shot.py` also runs."""

import json
from dataclasses import fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

from vlp.cli import pointing
from vlp.cli.finetune import chosen_recipe
from vlp.cli.models import add_model_flags
from vlp.cli.parser import add_search_flags, decoding_flags
from vlp.cli.settings import DataclassParser
from vlp.data.loader import Share
from vlp.data.records import Split
from vlp.distributed.world import World
from vlp.errors import UserError
from vlp.pretrained import load
from vlp.recipes.finetune import evaluate
from vlp.tasks.evaluation import EvalContext
from vlp.train.checkpoints import list_checkpoints
from vlp.train.results import claim_evaluation, scores_of, write_evaluation

_FOR_TRAINING: set[str | int] = {"rules", "cache", "cache_gb", "captions_per_image", "scenes"}
_FOR_TRAINING |= {"labels", "label_images", "text", "events_per_window"}


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["pointing"]:
        pointing.main(arguments[1:])
    else:
        _evaluate(*chosen_recipe("vlp evaluate", arguments, "pointing"), arguments)


def _evaluate(name: str, recipe: ModuleType, arguments: list[str]) -> None:
    flags = _parse(name, recipe.Data, arguments[1:])
    every_checkpoint = flags.every_checkpoint
    models = list_checkpoints(Path(flags.model) / "checkpoints") if every_checkpoint else [flags.model]
    if not models:
        raise UserError(f"there are no checkpoints in {flags.model}; give --model a pretraining run's folder")
    folders = _output_folders(flags, models)
    world, splits = World.join(), flags.data.read(training=False, split=flags.split)
    # Checkpoints are compared on validation data, so that the test split is still scored only once.
    usual: list[Split] = ["val"] if every_checkpoint and "val" in splits else ["val", "test"]
    wanted = [flags.split] if flags.split else usual
    if not set(wanted) & set(splits):
        raise UserError(f"the data has no {' or '.join(wanted)} split; choose one of {', '.join(splits)} with --split")
    for folder in folders.values():
        claim_evaluation(folder, [split for split in wanted if split in splits])

    unreadable = 0
    for source in models:
        model = load(source, flags.device or world.device, flags.precision)
        model.decoding = replace(model.decoding, **decoding_flags(flags))
        share = Share.of(world, flags.batch_size or model.batch_size, flags.data.workers)
        context = EvalContext(model, replace(world, device=model.device), share, final=True)
        outcomes = evaluate(recipe.RECIPE, context, splits, wanted)
        for split, outcome in outcomes.items():
            unreadable += len(splits[split]) - len({marked.place for marked in outcome.scored})
        if world.is_main_process:
            step = {"step": int(source.name.removeprefix("step-"))} if every_checkpoint else {}
            print(json.dumps(step | scores_of(outcomes)), flush=True)
            if flags.output:
                write_evaluation(folders[source], recipe.RECIPE.title, str(source), outcomes, splits)
    if unreadable:
        raise UserError(
            "some samples could not be read, so they have no real prediction and the scores leave them out; "
            "the log names each one"
        )


def _output_folders(flags: Any, models: list[Any]) -> dict[Any, Path]:
    """Return the folder for each model's results, or none without --output."""
    if not flags.output:
        return {}
    if (flags.output / "run.json").exists():
        raise UserError(f"{flags.output} holds a run's own results; choose another --output")
    return {source: flags.output / source.name if flags.every_checkpoint else flags.output for source in models}


def _parse(name: str, data: type, arguments: list[str]) -> Any:
    parser = DataclassParser(prog=f"vlp evaluate {name}", description="Print a saved model's scores, as JSON.")
    add_model_flags(parser)
    split_help = "by default val and test. Data with no splits is test, but val is what finetuning holds out of it"
    parser.add_argument("--split", choices=get_args(Split), help=split_help)
    parser.add_argument("--output", type=Path, help="also write predictions, scores.json and report.html here")
    parser.add_argument("--every_checkpoint", action="store_true", help="--model is a run: score each checkpoint")
    parser.add_class_arguments(data, "data", skip=_FOR_TRAINING & {entry.name for entry in fields(data)})
    add_search_flags(parser)
    return parser.instantiate(parser.parse_args(arguments))
