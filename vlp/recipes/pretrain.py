"""Pretraining: captions predicted left to right or with blanks, from shards, on DeepSpeed."""

import logging
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from vlp.data.loader import Loader, PatchDrop
from vlp.data.text.sequences import CaptionProcessor
from vlp.errors import UserError
from vlp.objectives.language_modelling import LanguageModelling
from vlp.pretrained import Model
from vlp.pretrained.card import write_card
from vlp.train.calibration import calibrate
from vlp.tasks.evaluation import mean_loss, sample_captions
from vlp.train.setup import (
    RecipeConfig,
    begin,
    contrastive_identity,
    evaluation_loader,
    starting_model,
    training_loader,
    word_objective,
)
from vlp.train.results import write_unscored
from vlp.data.shards.config import ShardsConfig
from vlp.settings import at_least, may_change_on_resume, within
from vlp.train.engines.deepspeed import DeepSpeedEngine
from vlp.train.logging import Metrics, read_history
from vlp.train.loop import Task, fit
from vlp.train.run import open_run
from vlp.distributed.world import World

log = logging.getLogger(__name__)

USUAL_MAX_TOKENS = 128  # Web captions have a long tail, and the longest would set the memory that a step needs.
DROPPING_SHARE = 0.9  # of the run; the rest sees every patch, as all later use does


@dataclass
class PretrainConfig(RecipeConfig):
    """Pretrain the unified model.

    Args:
        bidirectional_share: The share of captions that are predicted with blanks, not left to right.
        patch_drop: The share of each image's pooling cells that is dropped, until the last tenth of the run.
        contrastive: The weight of a contrastive loss. It gives the joint embedding that `vlp search` needs.
    """

    output: Path = may_change_on_resume(Path("runs/pretrain"))
    data: ShardsConfig = field(default_factory=ShardsConfig)
    bidirectional_share: float = 0.25
    patch_drop: float = 0.0
    contrastive: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        within(0, 1, "--", self, "bidirectional_share", "patch_drop")
        at_least(0, "--", self, "contrastive")
        if self.model.decoder and self.bidirectional_share:
            raise UserError(f"{self.model.decoder} reads only from left to right; add --bidirectional_share 0")


def run(config: PretrainConfig) -> None:
    world, facts = begin(config, config.data.shards, "--data.shards")
    train, val, identity = config.data.open(config.train.batch_size, config.seed, world)
    with open_run(config.output, config, identity | contrastive_identity(config, world), world) as run:
        if run.finished:
            return
        model = starting_model(config, run)
        model.network.limit_words(None)
        torch.manual_seed(config.seed)
        model.keep_only(embedder=config.contrastive > 0)
        model.styles, model.novel_words = [], []
        max_tokens = config.model.max_tokens or min(USUAL_MAX_TOKENS, model.max_tokens)
        model.decoding = config.decoding.fitted(max_tokens, model.positions)
        writer = CaptionProcessor(model.tokenizer, max_tokens, config.data.captions_per_image)
        mixed = replace(writer, bidirectional_share=config.bidirectional_share)
        loader = training_loader(train, mixed, model, config, world)
        loader.drop = _patch_drop(config, model, config.train.total_steps(loader.schedule.steps_per_epoch))
        if not (config.init or run.checkpoint):
            calibrate(model.network, loader, world)
        held_out = evaluation_loader(val, model, loader.share, writer) if val else None
        validate = partial(_validate, model, held_out, world) if held_out else None
        objective = word_objective(model, config, config.contrastive)
        fit(Task(model, objective, loader, validate), config.train, run, DeepSpeedEngine)
        if world.is_main_process:
            heading = "Held-out pictures" if val else "Training pictures"
            write_unscored(run.folder, "Pretraining", facts, heading, sample_captions(model, val or train, 12))
            losses = [line["val_loss"] for line in read_history(run.folder) if line.get("val_loss") is not None]
            write_card(run.folder, "Pretraining", identity, {"val": {"loss": losses[-1]}} if losses else {})
        run.finish()
        log.info("The model is in %s", run.folder / "model")


def _patch_drop(config: PretrainConfig, model: Model, steps: int) -> PatchDrop | None:
    if not (config.patch_drop and model.network.tower):
        return None
    cells = model.network.tower.cells(config.model.frames)
    return PatchDrop(cells, max(1, round(cells * (1 - config.patch_drop))), int(DROPPING_SHARE * steps))


def _validate(model: Model, loader: Loader, world: World) -> Metrics:
    if world.is_main_process:
        for sample, caption in sample_captions(model, loader.source, 3):
            log.info("  wrote: %s\n  truth: %s", caption, sample.texts[0])
    return {"loss": mean_loss(LanguageModelling(model.network), loader, world)}
