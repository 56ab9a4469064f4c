"""Running a model over held-out data."""

import logging
from collections.abc import Iterator
from contextlib import suppress

from vlp.data.batch import Batch
from vlp.data.loader import Loader
from vlp.data.source import Source
from vlp.errors import BadSample, UserError
from vlp.objectives.objective import Objective
from vlp.pretrained import Model
from vlp.recipes.results import thumbnails
from vlp.report import Example
from vlp.train.world import World

log = logging.getLogger(__name__)


def batches(loader: Loader, world: World) -> Iterator[Batch]:
    """This rank's share of one pass, on its device."""
    for batch in loader.one_pass():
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


def sample_captions(model: Model, source: Source, count: int) -> list[Example]:
    """What the model says of a source's first few samples."""
    samples = []
    for place in range(min(count, len(source))):
        with suppress(BadSample):  # the pass over the data names these
            samples.append(source.read(0, place))
    model.network.eval()
    captions = (caption for _, caption in model.stream(sample.media for sample in samples))
    return [
        Example(str(sample.key), thumbnails(sample.media), caption.text, sample.texts)
        for sample, caption in zip(samples, captions, strict=True)
        if sample.texts and not isinstance(caption, BadSample)
    ]
