"""Running a model over held-out data."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from vlp.data.batch import Batch
from vlp.data.loader import Loader, Share
from vlp.data.sample import ListSource, Sample, Source
from vlp.errors import BadSample, UserError
from vlp.objectives.objective import Objective
from vlp.pretrained import Model
from vlp.train.setup import evaluation_loader
from vlp.report import Outline, Timeline
from vlp.distributed.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")


class ScoredPrediction(NamedTuple):
    """One prediction beside the truth."""

    place: int  # of its sample
    prediction: str
    references: Sequence[str]
    score: float | None
    question: str | None = None
    outlines: Sequence[Outline] = ()
    timeline: Timeline | None = None


class EvalResult(NamedTuple):
    marked: list[ScoredPrediction]
    predictions: Any  # as the benchmark's server wants them
    scores: dict[str, float]  # empty for a test set whose truth is not published
    intervals: Mapping[str, tuple[float, float]] = {}
    tables: Mapping[str, Sequence[Sequence[str]]] = {}  # for the report
    seconds: float = 0.0


@dataclass(frozen=True)
class EvalContext:
    """A model about to be examined on all ranks. A `final` one gets the measures that are too slow for every pass."""

    model: Model
    world: World
    share: Share
    final: bool = False

    @torch.no_grad()
    def predict(self, samples: Sequence[Sample], predict: Callable[[Batch], Sequence[T]]) -> dict[int, T]:
        """A prediction for each readable sample, by its place. Each is made once, and every rank gets all."""
        mine = [
            (place, prediction)
            for batch in batches(evaluation_loader(ListSource(samples), self.model, self.share), self.world)
            if any(key is not None for key in batch.keys)
            for place, key, prediction in zip(batch.places, batch.keys, predict(batch), strict=True)
            if key is not None
        ]
        return self._gathered(mine)

    def share_out(
        self, samples: Sequence[Sample], predict: Callable[[Iterable[Sample]], Iterable[T | BadSample]]
    ) -> dict[int, T]:
        """The same where `predict` reads the samples by itself."""
        places, mine = range(self.world.rank, len(samples), self.world.size), []
        results = self.world.watchdog.watched(predict(samples[place] for place in places))
        for place, result in zip(places, results, strict=True):
            if isinstance(result, BadSample):
                log.warning("left out of the evaluation: %s: %s", samples[place].key, result)
            else:
                mine.append((place, result))
        return self._gathered(mine)

    def _gathered(self, mine: list[tuple[int, T]]) -> dict[int, T]:
        if not (predictions := dict(sorted(self.world.gather(mine), key=lambda pair: pair[0]))):
            raise UserError("none of the samples to evaluate on can be read; the log names each one")
        return predictions


Evaluator = Callable[[EvalContext, Sequence[Sample]], EvalResult]


def batches(loader: Loader, world: World) -> Iterator[Batch]:
    """This rank's share of one pass, on its device."""
    for batch in world.watchdog.watched(loader.one_pass()):
        for fault in batch.faults:
            log.warning("left out of the evaluation: %s", fault)
        yield batch.to(world.device)


def mean_loss(objective: Objective, loader: Loader, world: World) -> float:
    sums = {"loss": 0.0, "count": 0.0}
    for batch in batches(loader, world):
        sums["loss"] += objective(batch)["loss"].item()
        sums["count"] += objective.counts(batch)["loss"]
    totals = world.total(sums)
    if not totals["count"]:
        raise UserError("none of the validation samples can be read; the log names each one")
    return totals["loss"] / totals["count"]


def sample_captions(model: Model, source: Source, count: int) -> list[tuple[Sample, str]]:
    """What the model says of a source's first few samples."""
    samples = []
    for place in range(min(count, len(source))):
        with suppress(BadSample):  # the pass over the data names these
            samples.append(source.read(0, place))
    model.network.eval()
    captions = (caption for _, caption in model.stream(sample.media for sample in samples))
    pairs = zip(samples, captions, strict=True)
    return [(sample, said[0].text) for sample, said in pairs if sample.texts and not isinstance(said, BadSample)]
