"""Where a run's figures go: `metrics.jsonl`, the terminal or log, and TensorBoard or Weights & Biases."""

import hashlib
import json
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from vlp.system import write_atomically
from vlp.train.config import TrainConfig

log = logging.getLogger(__name__)

Metrics = dict[str, float]
_SECONDS_BETWEEN_LINES = 10


def read_history(folder: Path) -> list[dict[str, Any]]:
    """The lines of `metrics.jsonl`, without a last one that a crash left half written."""
    path = folder / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines if line.startswith("{")]


class MetricsLogger:
    """Rank 0's. Steps after the checkpoint that a run resumes from are taken out, since they will be run again."""

    def __init__(self, folder: Path, step: int, total: int, config: TrainConfig, held: ExitStack) -> None:
        kept = "".join(json.dumps(line) + "\n" for line in read_history(folder) if line["step"] <= step)
        write_atomically(folder / "metrics.jsonl", kept.encode())
        self._file = held.enter_context((folder / "metrics.jsonl").open("a", buffering=1))
        self._trackers = []
        if config.tensorboard:
            self._trackers.append(held.enter_context(_tensorboard(folder, step)))
        if config.wandb:
            self._trackers.append(held.enter_context(_wandb(folder, config.wandb)))
        self._bar = held.enter_context(tqdm(total=total, initial=step, unit="step", disable=None, dynamic_ncols=True))
        if not self._bar.disable:
            held.enter_context(logging_redirect_tqdm([logging.getLogger("vlp")]))
        self._first, self._total = step, total
        self._began, self._last_line = time.monotonic(), -math.inf

    def advance(self) -> None:
        self._bar.update()

    def write(self, step: int, figures: Metrics) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in figures.items()}  # JSON has no NaN
        self._file.write(json.dumps({"step": step} | finite) + "\n")
        for track in self._trackers:
            track(step, figures)
        headline = f"loss {figures['loss']:.4f}, {figures['samples_per_second']:,.0f} pairs/s"
        if unknown := figures["unknown_token_share"]:
            headline += f", {unknown:.2%} unknown tokens"
        if truncated := figures["truncated_share"]:
            headline += f", {truncated:.2%} of tokens truncated"
        self._bar.set_postfix_str(headline, refresh=False)
        validation = "".join(f", {name} {value:.4g}" for name, value in figures.items() if name.startswith("val_"))
        now = time.monotonic()
        if validation or (
            self._bar.disable and (now - self._last_line > _SECONDS_BETWEEN_LINES or step == self._total)
        ):
            left = tqdm.format_interval((now - self._began) / (step - self._first) * (self._total - step))
            log.info("step %d/%d: %s%s, %s left", step, self._total, headline, validation, left)
            self._last_line = now


@contextmanager
def _tensorboard(folder: Path, step: int) -> Iterator[Callable[[int, Metrics], None]]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1) as writer:

        def track(step: int, figures: Metrics) -> None:
            for name, value in figures.items():
                writer.add_scalar(name, value, step)

        yield track


@contextmanager
def _wandb(folder: Path, project: str) -> Iterator[Callable[[int, Metrics], None]]:
    import wandb

    identity = hashlib.sha256(str(folder.resolve()).encode() + (folder / "run.json").read_bytes()).hexdigest()[:16]
    settings = yaml.safe_load((folder / "config.yaml").read_bytes())
    with wandb.init(project=project, id=identity, name=folder.name, dir=folder, config=settings, resume="allow") as run:
        yield lambda step, figures: run.log(figures, step=step)
