"""Running a model over held-out data, on all ranks."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from vlp.data.batch import Batch
from vlp.data.loader import Loader, Share, evaluation_loader
from vlp.data.sample import ListSource, Sample
from vlp.distributed.world import World
from vlp.errors import BadSample, UserError
from vlp.objectives.objective import Objective
from vlp.tasks.bundle import ModelBundle
from vlp.tasks.results import EvalResult

log = logging.getLogger(__name__)

Prediction = TypeVar("Prediction")


@dataclass(frozen=True)
class EvalContext:
    """A model that is evaluated on all ranks. A `final` evaluation adds the metrics that are slow to compute."""

    model: ModelBundle
    world: World
    share: Share
    final: bool = False

    @torch.no_grad()
    def predict_batches(
        self, samples: Sequence[Sample], predict: Callable[[Batch], Sequence[Prediction]]
    ) -> dict[int, Prediction]:
        """Return a prediction for each readable sample, by its place. Each is made once, and every rank gets all.

        `predict` gives one for each slot of a batch, also for the empty slot of an unreadable sample.
        """
        loader = evaluation_loader(ListSource(samples), self.model.image_processor, self.share)
        made_here = []
        for batch in _batches(loader, self.world):
            if any(key is not None for key in batch.keys):
                slots = zip(batch.places, batch.keys, predict(batch), strict=True)
                made_here += [(place, prediction) for place, key, prediction in slots if key is not None]
        return self._gathered(made_here)

    def predict_samples(
        self, samples: Sequence[Sample], predict: Callable[[Iterable[Sample]], Iterable[Prediction | BadSample]]
    ) -> dict[int, Prediction]:
        """Return the same as `predict_batches`, from a function that reads this rank's samples by itself."""
        places = range(self.world.rank, len(samples), self.world.size)
        results = self.world.watchdog.watched(predict(samples[place] for place in places))
        made_here = []
        for place, result in zip(places, results, strict=True):
            if isinstance(result, BadSample):
                log.warning("left out of the evaluation: %s: %s", samples[place].key, result)
            else:
                made_here.append((place, result))
        return self._gathered(made_here)

    def _gathered(self, made_here: list[tuple[int, Prediction]]) -> dict[int, Prediction]:
        predictions = dict(self.world.gather(made_here))
        if not predictions:
            raise UserError("none of the samples to evaluate on can be read; the log names each one")
        return {place: predictions[place] for place in sorted(predictions)}


Evaluator = Callable[[EvalContext, Sequence[Sample]], EvalResult]


def mean_loss(objective: Objective, loader: Loader, world: World) -> float:
    """Return the objective's loss over one epoch of `loader`, on all ranks together."""
    sums = {"loss": 0.0, "count": 0.0}
    for batch in _batches(loader, world):
        sums["loss"] += objective(batch)["loss"].item()
        sums["count"] += objective.counts(batch)["loss"]
    totals = world.total(sums)
    if not totals["count"]:
        raise UserError("none of the validation samples can be read; the log names each one")
    return totals["loss"] / totals["count"]


def _batches(loader: Loader, world: World) -> Iterator[Batch]:
    """Yield this rank's share of one epoch, on its device."""
    for batch in world.watchdog.watched(loader.one_epoch()):
        for fault in batch.faults:
            log.warning("left out of the evaluation: %s", fault)
        yield batch.to(world.device)
