"""Pretraining: captions predicted left to right or with blanks, from shards, on DeepSpeed."""

import hashlib
import logging
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from vlp.data.loader import Loader, PatchDrop
from vlp.data.sentences import CaptionWriter
from vlp.data.shapes.samples import Shapes
from vlp.data.shard_list import list_shards
from vlp.data.shard_source import ShardSource
from vlp.data.source import FirstOf, ListSource, Source
from vlp.objectives.words import WordPrediction
from vlp.pretrained import Model
from vlp.recipes.calibration import calibrate
from vlp.recipes.evaluation import mean_loss, sample_captions
from vlp.recipes.recipe import DataConfig, RecipeConfig, begin, evaluation_loader, starting_model, training_loader
from vlp.recipes.results import write_unscored
from vlp.settings import at_least, free, within
from vlp.train.deepspeed_engine import DeepSpeedEngine
from vlp.train.journal import Figures
from vlp.train.loop import Task, fit
from vlp.train.run import open_run
from vlp.train.world import World

log = logging.getLogger(__name__)

DROPPING_SHARE = 0.9  # of the run; the rest sees every patch, as all later use does


@dataclass
class ShardsConfig(DataConfig):
    """The data.

    Args:
        shards: A brace pattern, a glob or a folder of WebDataset shards. Join several with `::`.
        val_shards: Held-out shards, for the validation loss and sample captions.
        val_samples: How many of their samples are used.
        captions_per_image: Of an image with more, each pass takes this many at random.
    """

    shards: str | None = free(None)
    val_shards: str | None = free(None)
    val_samples: int = free(2048)
    captions_per_image: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(1, "--data.", self, "val_samples", "captions_per_image")


@dataclass
class PretrainConfig(RecipeConfig):
    """Pretrain the unified model.

    Args:
        bidirectional_share: The share of captions that are predicted with blanks, not left to right.
        patch_drop: The share of each image's pooling cells that is dropped, until the last tenth of the run.
    """

    output: Path = free(Path("runs/pretrain"))
    data: ShardsConfig = field(default_factory=ShardsConfig)
    bidirectional_share: float = 0.25
    patch_drop: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        within(0, 1, "--", self, "bidirectional_share", "patch_drop")


def run(config: PretrainConfig) -> None:
    world, facts = begin(config, config.data.shards, "--data.shards")
    train, val, identity = _sources(config, world)
    with open_run(config.output, config, {"--data.shards": identity}, world) as run:
        if run.finished:
            return
        model = starting_model(config, run)
        model.forget_answers()
        model.network.limit_words(None)
        objective = WordPrediction(model.network)
        writer = CaptionWriter(model.tokenizer, config.model.max_tokens, config.data.captions_per_image)
        mixed = replace(writer, bidirectional_share=config.bidirectional_share)
        loader = training_loader(train, mixed, model, config, world)
        loader.drop = _patch_drop(config, model, config.train.total_steps(loader.schedule.steps_per_epoch))
        if not (config.init or run.checkpoint):
            calibrate(model.network, loader, world)
        held_out = evaluation_loader(val, model, loader.share, writer) if val else None
        validate = partial(_validate, model, objective, held_out, world) if held_out else None
        fit(Task(model, objective, loader, validate), config.train, run, DeepSpeedEngine)
        if world.leads:
            heading = "Held-out pictures" if val else "Training pictures"
            write_unscored(run.folder, "Pretraining", facts, heading, sample_captions(model, val or train, 12))
        run.finish()
        log.info("The model is in %s", run.folder / "model")


def _sources(config: PretrainConfig, world: World) -> tuple[Source, Source | None, str]:
    """The data to train and to validate on, and what tells the first from any other, wherever it lies."""
    data = config.data
    val: Source | None = None if data.shards else ListSource(Shapes("val", min(256, data.val_samples)))
    if data.val_shards:
        val = FirstOf(ShardSource(world.by_leader(partial(list_shards, data.val_shards)), 32, seed=0), data.val_samples)
    if not data.shards:
        return ListSource(Shapes("train", data.scenes), config.seed), val, "the built-in shapes"
    shards = world.by_leader(partial(list_shards, data.shards))
    source = ShardSource(shards, config.train.batch_size, config.seed)
    contents = [(path.name, samples, path.stat().st_size) for path, samples in shards]
    digest = hashlib.sha256(ascii(contents).encode()).hexdigest()
    return source, val, f"{len(source):,} samples in {len(shards):,} shards ({digest[:8]})"


def _patch_drop(config: PretrainConfig, model: Model, steps: int) -> PatchDrop | None:
    if not (config.patch_drop and model.network.tower):
        return None
    cells = model.network.tower.cells(config.model.frames)
    return PatchDrop(cells, max(1, round(cells * (1 - config.patch_drop))), int(DROPPING_SHARE * steps))


def _validate(model: Model, objective: WordPrediction, loader: Loader, world: World) -> Figures:
    if world.leads:
        for sample, caption in sample_captions(model, loader.source, 3):
            log.info("  wrote: %s\n  truth: %s", caption, sample.texts[0])
    return {"loss": mean_loss(objective, loader, world)}
