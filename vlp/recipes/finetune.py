"""What all finetuning does: train on Accelerate, keep the best model on validation, and score the test split once."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from vlp.data.media.features import WHERE_BOXES_GO, Features, FeatureWidths
from vlp.data.loader import TextProcessor
from vlp.data.media.sources import present
from vlp.data.records import Split
from vlp.data.sample import Sample, Source
from vlp.data.splits import Splits
from vlp.data.media.processor import ImageProcessor
from vlp.errors import BadSample, UserError
from vlp.objectives.objective import Objective
from vlp.pretrained import Model, load
from vlp.pretrained.card import write_card
from vlp.pretrained.store import DTYPES
from vlp.train.calibration import calibrate
from vlp.tasks.evaluation import Evaluator, EvalResult, EvalContext
from vlp.data.feature_cache import FeatureCache
from vlp.data.config import FinetuneData
from vlp.data.text.lengths import fit_lengths
from vlp.train.setup import RecipeConfig, begin, contrastive_identity, share_of, starting_model, training_loader
from vlp.train.results import scores_of, write_results, write_unscored
from vlp.train.summary import write_summary
from vlp.settings import within
from vlp.system import cache_folder
from vlp.train.engines.accelerate import AccelerateEngine
from vlp.train.loop import Task, fit
from vlp.train.run import open_run
from vlp.distributed.world import World

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class FinetuneConfig(RecipeConfig):
    """Finetuning.

    Args:
        limit_words: A new model writes only words that the training texts hold, which makes a small one much faster.
    """

    data: FinetuneData
    limit_words: bool = False


@dataclass(kw_only=True)
class WritingConfig(FinetuneConfig):
    """Learning to write.

    Args:
        label_smoothing: Of the cross-entropy on words.
    """

    label_smoothing: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        within(0, 0.9, "--", self, "label_smoothing")


class Lesson(NamedTuple):
    objective: Objective
    writer: TextProcessor
    source: Source
    image_processor: ImageProcessor


Fill = Callable[[Sequence[Sample]], Sequence[Sample]]  # swaps the pixels of images and clips for cached features


@dataclass(frozen=True)
class Recipe:
    """What sets one kind of finetuning apart."""

    title: str
    best_by: str
    prepare: Callable[[Model, Sequence[Sample], Any], None]  # fits a starting model's heads to the training samples
    lesson: Callable[[Model, Sequence[Sample], Any], Lesson]
    evaluate: Evaluator
    cached: Callable[[Fill, Model, Sequence[Sample]], Sequence[Sample]] = lambda fill, model, samples: fill(samples)


def finetune(recipe: Recipe, config: FinetuneConfig) -> None:
    world, facts = begin(config, config.data.named, "--data.annotations")
    splits = config.data.read(training=True)
    data = world.run_on_main_process(lambda: config.data.identity(splits))
    with open_run(config.output, config, data | contrastive_identity(config, world), world) as run:
        if run.finished:
            return
        model = starting_model(config, run, _stored_widths(splits["train"]))
        if not run.checkpoint:
            _refuse_missing_boxes(model)
            torch.manual_seed(config.seed)
            recipe.prepare(model, splits["train"], config)
            fit_lengths(model, config.decoding, splits["train"])
        fill = _filler(model, config, world)
        train, val = splits["train"], splits.get("val", ())
        if fill:
            train, val = recipe.cached(fill, model, train), val and recipe.cached(fill, model, val)
        objective, writer, source, image_processor = recipe.lesson(model, train, config)
        loader = replace(training_loader(source, writer, model, config, world), image_processor=image_processor)
        loader.augment = not config.model.freeze_tower  # so that the cache changes the speed and nothing else
        if not (config.init or run.checkpoint):
            calibrate(model.network, loader, world)
        context = EvalContext(model, world, loader.share)
        task = Task(model, objective, loader)
        if val:
            task = replace(task, validate=lambda: recipe.evaluate(context, val).scores, best_by=recipe.best_by)
        progress = fit(task, config.train, run, AccelerateEngine)

        chosen, step = ("best", progress.best_step) if val else ("last", progress.step)
        log.info("Keeping the %s model, that of step %d", chosen, step)
        outcomes = evaluate(recipe, replace(context, model=load(run.folder / "model", world.device), final=True), splits)
        facts[f"{chosen.title()} step"] = f"{step:,} of {progress.step:,}"
        if outcomes:
            world.run_on_main_process(lambda: write_results(run.folder, recipe.title, facts, outcomes, splits))
            world.run_on_main_process(lambda: write_summary(run.folder, model, recipe.best_by, outcomes, splits))
        else:
            world.run_on_main_process(lambda: write_unscored(run.folder, recipe.title, facts, "", []))
        world.run_on_main_process(lambda: write_card(run.folder, recipe.title, data, scores_of(outcomes)))
        run.finish()
        log.info("The model and report.html are in %s", run.folder)


def evaluate(
    recipe: Recipe, context: EvalContext, splits: Splits, wanted: Iterable[Split] = ("val", "test")
) -> dict[Split, EvalResult]:
    outcomes = {}
    for split in (split for split in wanted if split in splits):
        began, outcome = time.perf_counter(), recipe.evaluate(context, splits[split])
        outcomes[split] = outcome._replace(seconds=time.perf_counter() - began)
        if outcome.scores:
            log.info("%s: %s %.2f", split, recipe.best_by, outcome.scores[recipe.best_by])
            if unreadable := len(splits[split]) - len({marked.place for marked in outcome.marked}):
                outcome.scores["unreadable"] = unreadable
    return outcomes


def limit_words(model: Model, config: FinetuneConfig, sentences: Iterable[list[int]]) -> None:
    """Limit a new model to the tokens of `sentences`, or add those to the words of one that is limited already."""
    head = model.network.head
    if head.words is None and (config.init or not config.limit_words):  # a pretrained model keeps all that it knows
        return
    known = () if head.words is None else head.words.tolist()
    model.network.limit_words({model.tokenizer.specials.end, *known, *chain.from_iterable(sentences)})


def _refuse_missing_boxes(model: Model) -> None:
    spec = model.network.spec
    if spec.relates_boxes and not (spec.tower or spec.trained_on_boxes):
        raise UserError(f"{blueprint.config.decoder} needs boxes, and these features have none; {WHERE_BOXES_GO}")


def _stored_widths(samples: Sequence[Sample]) -> FeatureWidths | None:
    """None unless the samples are stored features."""
    for sample in samples:
        try:
            media = present(sample.media)
        except BadSample:
            continue
        if not isinstance(media, Features):
            return None
        return FeatureWidths(media.values.shape[1], media.flow_width, has_boxes=media.boxes is not None)
    return None


def _filler(model: Model, config: FinetuneConfig, world: World) -> Fill | None:
    if not (model.network.tower and model.network.tower.frozen):
        return None
    root = config.data.cache or cache_folder() / "features"
    cache = FeatureCache(root, config.data.cache_gb, model, DTYPES[config.train.precision], world)
    return partial(cache.fill, share=share_of(world, config.train.micro_batch_size, config.data.workers))
