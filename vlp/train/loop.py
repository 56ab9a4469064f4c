"""The training loop of every recipe."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vlp.data.batch import Batch
from vlp.data.loader import Loader
from vlp.data.sampler import Purpose, generator
from vlp.distributed.hardware import why_compiling_fails
from vlp.distributed.world import World
from vlp.errors import UserError
from vlp.kernels import checkpoint_activations, compile_blocks
from vlp.objectives.objective import Objective
from vlp.pretrained import Model
from vlp.pretrained.store import WEIGHTS, model_files, read_tensors
from vlp.train.checkpoints import MOMENTS_FILE, Files, Progress, save_checkpoint, save_model
from vlp.train.config import TrainConfig
from vlp.train.engines.base import EngineType
from vlp.train.guards import GradientWatch, check_bad_share
from vlp.train.logging import Metrics, MetricsLogger
from vlp.train.meter import Meter
from vlp.train.optimizer import learning_rate
from vlp.train.preemption import Stopped, StopRequest
from vlp.train.run import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingJob:
    model: Model
    objective: Objective
    loader: Loader
    validate: Callable[[], Metrics] | None = None  # every rank calls it, and gets the same figures
    best_by: str | None = None  # `model/` keeps the weights with the most of this figure, or else the last


def fit(job: TrainingJob, config: TrainConfig, run: Run, engine_type: EngineType) -> Progress:
    """Train from the run's checkpoint, whose weights the model already has, to the end; and write `model/`."""
    return _Trainer(job, config, run, engine_type).train()


class _Trainer:
    def __init__(self, job: TrainingJob, config: TrainConfig, run: Run, engine_type: EngineType) -> None:
        self.job, self.config, self.run, self.world = job, config, run, run.world
        self.total = config.total_steps(job.loader.schedule.steps_per_epoch)
        self.progress = replace(run.checkpoint.progress) if run.checkpoint else Progress()
        self.eval_every = config.eval_every or max(job.loader.schedule.steps_per_epoch, self.total // 50)
        self.saved = self.progress.step
        self.stop = StopRequest(self.world)
        if config.activation_checkpointing:
            checkpoint_activations(job.model.network)
        if _should_compile(config.compile, self.world):
            compile_blocks(job.model.network)
        updates = self.progress.step - self.progress.skipped_steps
        self.engine = engine_type(job.objective.train(), config, self.world, updates)
        if run.checkpoint:
            log.info("Resuming after step %d, from %s", self.progress.step, run.checkpoint.folder)
            self.engine.load_moments(read_tensors(run.checkpoint.folder, MOMENTS_FILE))
        self.meter, self.watch = Meter(self.world.size), GradientWatch(self.world)
        self.next_save = time.monotonic() + 60

    def train(self) -> Progress:
        first = self.progress.step
        with ExitStack() as held:
            held.enter_context(self.stop.listening())
            journal = (
                MetricsLogger(self.run.folder, first, self.total, self.config, held)
                if self.world.is_main_process
                else None
            )
            steps = held.enter_context(closing(self.job.loader.steps(first, self.total)))
            timed = self.meter.timed(steps)
            try:
                for step in self.world.watchdog.watched(range(first + 1, self.total + 1)):
                    self._advance(step, *self.stop.unless_asked(lambda: next(timed), self._count), journal)
            except Stopped:
                self.watch.check(self.progress)
                self._save()
                log.info("Stopped after step %d, which is saved; the same command goes on from here", self.saved)
                self.stop.exit(self.saved - first)
        if self.progress.best_step is None:
            self._export()
        return self.progress

    def _advance(self, step: int, batches: list[Batch], tally: dict[str, float], journal: MetricsLogger | None) -> None:
        config, last = self.config, step == self.total
        sums, norm = self._step(step, batches, tally)
        validates = self.job.validate and (last or step % self.eval_every == 0)
        logs = last or validates or step % config.log_every == 0
        saves = last or (step % config.save_every == 0 if config.save_every else tally["save"])
        if logs or saves or self.watch.due:
            self.watch.check(self.progress)
        if logs:
            figures = self._figures(sums, norm, tally) | (self._validate() if validates else {})
            if journal:
                journal.write(step, figures)
        if saves:
            self._save()
        if journal:
            journal.advance()

    def _count(self, batches: list[Batch]) -> dict[str, float]:
        """What this rank has in a step, and whether it thinks a checkpoint is due."""
        tally: Counter[str] = Counter()
        for batch in batches:
            for fault in batch.faults:
                log.warning("left out %s", fault)
            tally.update({f"{name}_count": count for name, count in self.job.objective.counts(batch).items()})
            tally.update(pairs=batch.pairs, tokens=batch.tokens, unknown_tokens=batch.unknown_tokens)
            tally.update(truncated_tokens=batch.truncated_tokens)
            tally.update(good=len(batch.keys) - batch.keys.count(None), bad=len(batch.faults))
            tally.update(flops=round(self.job.objective.flops(batch)))
        return {**tally, "wait": self.meter.last_wait, "save": time.monotonic() > self.next_save}

    def _step(self, step: int, batches: list[Batch], tally: dict[str, float]) -> tuple[dict[str, Tensor], Tensor]:
        progress, loader = self.progress, self.job.loader
        progress.samples += int(tally["good"] + tally["bad"])
        progress.bad_samples += int(tally["bad"])
        check_bad_share(progress, len(loader.source), self.config.max_bad_share)
        _seed_dropout(int(generator(loader.seed, Purpose.DROPOUT, step, self.world.rank).integers(2**63)))
        sums, norm = self.engine.step(batches, tally["loss_count"], learning_rate(step, self.total, self.config))
        self.watch.add(step, norm, [key for batch in batches for key in batch.keys if key is not None])
        self.meter.add(tally)
        progress.step = step
        return sums, norm

    def _figures(self, sums: dict[str, Tensor], norm: Tensor, tally: dict[str, float]) -> Metrics:
        totals, step = self.world.total({name: value.item() for name, value in sums.items()}), self.progress.step
        return {
            **{name: total / max(1, tally[f"{name}_count"]) for name, total in totals.items()},
            "learning_rate": learning_rate(step, self.total, self.config),
            "grad_norm": norm.item(),
            "epoch": step / self.job.loader.schedule.steps_per_epoch,
            "samples": self.progress.samples,
            "bad_samples": self.progress.bad_samples,
            **self.meter.read(),
        }

    def _validate(self) -> Metrics:
        assert self.job.validate
        with self.meter.paused("validating"):
            self.job.objective.eval()
            with torch.no_grad(), self.engine.precision():
                figures = self.job.validate()
            self.job.objective.train()
            score = figures[self.job.best_by] if self.job.best_by else None
            if score is not None and (self.progress.best_score is None or score >= self.progress.best_score):
                self.progress.best_score, self.progress.best_step = score, self.progress.step
                self._export()
        return {f"val_{name}": value for name, value in figures.items()}

    def _model_files(self) -> Files:
        return {WEIGHTS: self.engine.weights(), **model_files(self.job.model)}

    def _export(self) -> None:
        files = self._model_files()
        self.world.run_on_main_process(lambda: save_model(self.run.folder / "model", files))

    def _save(self) -> None:
        if self.saved == self.progress.step:
            return
        began, self.saved = time.monotonic(), self.progress.step
        with self.meter.paused("saving"):
            files = self._model_files() | {MOMENTS_FILE: self.engine.moments()}
            root, keep = self.run.folder / "checkpoints", self.config.keep_checkpoints
            self.world.run_on_main_process(lambda: save_checkpoint(root, self.progress, files, keep))
        self.next_save = time.monotonic() + max(60, 100 * (time.monotonic() - began))


def _should_compile(asked: bool | None, world: World) -> bool:
    """Return whether all ranks compile. By default they do on GPUs, if every node is able to."""
    wanted = world.device.type == "cuda" if asked is None else asked
    if not wanted:
        return False
    reasons = world.gather([why_compiling_fails(world.device)])
    for rank, reason in enumerate(reasons):
        if reason:
            problem = f"torch.compile cannot run on the node of rank {rank}: {reason}"
            if asked:
                raise UserError(f"{problem}; install gcc, g++ and Python's headers, or set --train.compile false")
            log.info("Training uncompiled, since %s", problem)
            return False
    return True


def _seed_dropout(seed: int) -> None:
    """`torch.manual_seed` also queues a call for every kind of device that is not in use, which adds up over a run."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
