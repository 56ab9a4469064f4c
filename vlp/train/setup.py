"""What every recipe has: its settings, its starting model and its loaders."""

import logging
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import yaml

from vlp.data.media.features import FeatureWidths
from vlp.data.loader import Loader, Share, TextProcessor
from vlp.data.shards.redact import redacted
from vlp.data.rules import CURRENT_RULES
from vlp.data.sample import Source
from vlp.errors import UserError
from vlp.models.build import adapted, new_network
from vlp.models.config import BUILT_IN_TOWER, ModelConfig
from vlp.tasks.retrieval.objective import WithContrastive
from vlp.objectives.language_modelling import LanguageModelling
from vlp.pretrained import Model
from vlp.pretrained.store import WEIGHTS, locate, model_files, read_model
from vlp.data.text.lengths import DecodingConfig
from vlp.generation import Decoding
from vlp.settings import at_least, may_change_on_resume
from vlp.train.checkpoints import save_model
from vlp.train.config import TrainConfig
from vlp.train.run import Run, begun_run
from vlp.distributed.world import World

log = logging.getLogger(__name__)

_NEGATIVES = "the pool of contrastive negatives (--train.micro_batch_size × ranks)"


@dataclass
class DataConfig:
    """The data.

    Args:
        workers: Loader processes for each rank. By default none on a CPU, and up to 8 for a GPU.
        scenes: How many of the built-in shapes to train on, where no data is named.
        rules: The version of the rules that choose samples and splits. A resumed run keeps the one that it began with.
    """

    workers: int | None = may_change_on_resume(None)
    scenes: int = 4000
    rules: int = CURRENT_RULES

    def __post_init__(self) -> None:
        at_least(0, "--data.", self, "workers")
        at_least(1, "--data.", self, "scenes")


@dataclass
class RecipeConfig:
    """A run.

    Args:
        preset: The preset that the settings began as.
        architecture: A model from configs/models: another size, or a published baseline on the preset's tower.
        init: Start from a saved model, a checkpoint or a GIT checkpoint, keeping its image size and pooling.
        output: The run's folder. The same command again resumes it.
        seed: Decides the new weights, the order of the data, crops, blanks and dropout.
    """

    preset: str = "tiny"
    architecture: str | None = None
    init: Path | None = None
    output: Path = may_change_on_resume(Path("runs/run"))
    seed: int = 0
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    decoding: DecodingConfig = field(default_factory=DecodingConfig)

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**63:
            raise UserError(f"--seed must be a whole number from 0, not {self.seed}")
        if self.model.tower_pretrained is None:
            self.model.tower_pretrained = self.model.tower != BUILT_IN_TOWER


def begin(config: RecipeConfig, data: object | None, data_flag: str) -> tuple[World, dict[str, str]]:
    """Join the other ranks and say what this run is. `data` is None where the user named none."""
    if data is None and (stray := [name for name, value in vars(config.data).items() if _is_stray(name, value)]):
        raise UserError(f"--data.{stray[0]} needs {data_flag} too")
    if data is None and config.preset != "tiny":
        raise UserError(f"the {config.preset} preset needs {data_flag}; only tiny trains on the built-in shapes")
    world = World.join(config.train.threads, config.train.timeout)
    model = config.model
    pretrained = [name for name in (model.tower_pretrained and model.tower, model.bert) if name]
    facts = {
        "Preset": config.preset,
        "Starting weights": str(config.init or " and ".join(pretrained) or "random"),
        "Data": redacted(str(data or "the built-in shapes")),
    }
    where = f"{world.size} × {world.device.type} in {config.train.precision}"
    log.info("%s; %s", "; ".join(f"{name}: {fact}" for name, fact in facts.items()), where)
    return world, facts


def _is_stray(name: str, value: object) -> bool:
    """A file that is named with no training data would be ignored for the built-in shapes."""
    return isinstance(value, Path | str) and name != "cache"


def starting_model(config: RecipeConfig, run: Run, stored: FeatureWidths | None = None) -> Model:
    """The run's checkpoint if it has one, which needs no download; else `--init`; else a new model."""
    if run.checkpoint:
        return read_model(run.checkpoint.folder)

    def build() -> Model:
        torch.manual_seed(config.seed)
        if config.init:
            source = read_model(locate(config.init))
            network = adapted(source.network, config.model, stored)
            model = replace(source, network=network, preset=config.preset)
        else:
            if config.model.freeze_tower and not stored:
                _check_frozen_tower(config.model)
            model = Model(*new_network(config.model, stored), Decoding(), config.preset)
        model.decoding = config.decoding.fitted(0, model.positions)  # The recipe fits it again, to its texts.
        return model

    return build() if run.world.size == 1 else _handed_round(build, run)


def _check_frozen_tower(model: ModelConfig) -> None:
    """Refuse to freeze a random tower. The built-in one has no other weights, and serves to try a command out."""
    if model.tower == BUILT_IN_TOWER:
        log.warning("%s is random, and stays so when frozen; for real results name another --model.tower", model.tower)
    elif not model.tower_pretrained:
        raise UserError(
            f"--model.freeze_tower would keep {model.tower} random; "
            "give --model.tower_pretrained true, or --model.freeze_tower false"
        )


def _handed_round(build: Callable[[], Model], run: Run) -> Model:
    """Only rank 0 asks the hub for weights. The rest read its model from the run's folder."""
    folder = run.folder / ".start"

    def save() -> None:
        model = build()
        save_model(folder, {WEIGHTS: model.network.state_dict(), **model_files(model)})

    run.world.run_on_main_process(save)
    model = read_model(folder)
    run.world.gather([])  # all have read it
    run.world.run_on_main_process(lambda: shutil.rmtree(folder, ignore_errors=True))
    return model


def word_objective(model: Model, config: RecipeConfig, contrastive: float, smoothing: float = 0.0) -> LanguageModelling:
    if contrastive:
        return WithContrastive(model.unified, contrastive, config.train.micro_batch_size, smoothing)
    return LanguageModelling(model.network, smoothing)


def contrastive_identity(config: RecipeConfig, world: World) -> dict[str, str]:
    """Return what decides a contrastive run's negatives, which a resumed run must keep like its data.

    The negatives are one micro-batch of every rank. Where that is the whole step, any number of ranks gives the same.
    """
    if not getattr(config, "contrastive", 0):
        return {}

    def negatives(micro_batch_size: int) -> str:
        parts = math.ceil(config.train.batch_size / world.size / micro_batch_size)
        return "the whole batch" if parts == 1 else f"1/{parts} of the batch on {world.size} rank(s)"

    now = negatives(config.train.micro_batch_size)
    earlier = world.run_on_main_process(lambda: _unrecorded_micro_batch_size(config.output))
    if earlier and negatives(earlier) != now:
        raise UserError(f"{config.output} would resume with other negatives; keep --train.micro_batch_size {earlier}")
    return {_NEGATIVES: now}


def _unrecorded_micro_batch_size(output: Path) -> int | None:
    """Return the micro-batch size of a run of version 0.1, which recorded neither its negatives nor its ranks."""
    record, settings = begun_run(output), output / "config.yaml"
    if not record or _NEGATIVES in record.settings or not settings.exists():
        return None
    return yaml.safe_load(settings.read_bytes())["train"]["micro_batch_size"]


def training_loader(source: Source, writer: TextProcessor, model: Model, config: RecipeConfig, world: World) -> Loader:
    share = share_of(world, config.train.micro_batch_size, config.data.workers)
    unknown = model.tokenizer.specials.unknown
    return Loader(source, model.image_processor, writer, unknown, config.train.batch_size, share, config.seed, augment=True)


def evaluation_loader(source: Source, model: Model, share: Share, writer: TextProcessor = lambda texts, random: []) -> Loader:
    """Whole pictures and every patch, each sample on exactly one rank."""
    batch_size = share.micro_batch_size * share.ranks
    return Loader(source, model.image_processor, writer, model.tokenizer.specials.unknown, batch_size, share)


def share_of(world: World, micro_batch_size: int, workers: int | None) -> Share:
    on_gpu = world.device.type == "cuda"
    if workers is None:  # on a CPU a worker would only take a core from the step
        workers = max(count for count in (0, 1, 2, 4, 8) if count < world.cores) if on_gpu else 0
    return Share(micro_batch_size, world.rank, world.size, workers, pin_memory=on_gpu)
