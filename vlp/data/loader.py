"""Deals a source's samples out to ranks and workers, as micro-batches."""

import gc
import math
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from vlp.data.batch import Batch, pack, pack_excerpts
from vlp.data.sampler import Purpose, Schedule, generator
from vlp.data.text.sequences import IGNORE_INDEX, TokenSequence
from vlp.data.sample import Framed, ListSource, Source
from vlp.data.media.processor import ImageProcessor
from vlp.data.media.tensors import Inputs, Pixels, join
from vlp.errors import BadSample, UserError

TextProcessor = Callable[[Sequence[Any], np.random.Generator], list[TokenSequence]]


class Share(NamedTuple):
    """How this process takes its part of each step. None of it changes what a step sees."""

    micro_batch_size: int
    rank: int = 0
    ranks: int = 1
    workers: int = 0
    pin_memory: bool = False


class PatchDrop(NamedTuple):
    cells: int  # in the whole grid
    kept: int
    until_step: int


class _Item(NamedTuple):
    key: Any
    texts: tuple[Any, ...]
    inputs: Inputs
    sentences: list[TokenSequence]


@dataclass
class Loader(Dataset):
    source: Source
    image_processor: ImageProcessor
    writer: TextProcessor
    unknown_token: int
    batch_size: int
    share: Share
    seed: int = 0
    augment: bool = False
    drop: PatchDrop | None = None

    def __post_init__(self) -> None:
        self.schedule = Schedule(len(self.source), self.batch_size)
        self.accumulation = math.ceil(self.batch_size / self.share.ranks / self.share.micro_batch_size)

    def steps(self, first: int, last: int) -> Generator[list[Batch], None, None]:
        """This rank's micro-batches for each step from `first` up to `last`. Every rank gets as many."""
        if self.share.workers and isinstance(self.source, ListSource | Framed):
            self.source.before_fork()
        loader = DataLoader(
            self,
            sampler=range(first * self.accumulation, last * self.accumulation),
            batch_size=None,
            collate_fn=_as_it_is,
            num_workers=self.share.workers,
            pin_memory=self.share.pin_memory,
            worker_init_fn=_begin_worker,
            # Forked workers share the annotations, and a step's micro-batches are all fetched ahead.
            multiprocessing_context="fork" if self.share.workers else None,
            prefetch_factor=1 + math.ceil(self.accumulation / self.share.workers) if self.share.workers else None,
            generator=torch.Generator(),  # or starting to iterate would draw from dropout's stream
        )
        step: list[Batch] = []
        for batch in loader:
            if isinstance(batch, UserError):
                raise batch
            step.append(batch)
            if len(step) == self.accumulation:
                yield step
                step = []

    def one_pass(self) -> Iterator[Batch]:
        for step in self.steps(0, self.schedule.steps_per_epoch):
            yield from step

    def __getitem__(self, index: int) -> Batch | UserError:
        step, part = divmod(index, self.accumulation)
        parts = self.share.ranks * self.accumulation
        epoch, places = self.schedule.micro_batch(step, self.share.rank * self.accumulation + part, parts)
        try:
            return self._batch(epoch, places, self.drop if self.drop and step < self.drop.until_step else None)
        except (UserError, OSError) as error:  # raised in a worker, it would arrive wrapped in a traceback
            return UserError(str(error))

    def _batch(self, epoch: int, places: range, drop: PatchDrop | None) -> Batch:
        randoms = [generator(self.seed, Purpose.SAMPLE, epoch, place) for place in places or [0]]
        items: list[_Item | None] = [None] * len(randoms)
        faults = []
        for slot, place in enumerate(places):
            try:
                items[slot] = self._item(epoch, place, randoms[slot])
            except BadSample as fault:
                faults.append(str(fault))
        # An empty slot borrows a neighbour's picture to keep the batch's shape. With no sentence it carries no loss.
        filler = _Item(None, (), next((item.inputs for item in items if item), None) or self.image_processor.blank(), [])
        filled = [item or filler for item in items]
        inputs = join([item.inputs for item in filled])
        if drop and isinstance(inputs, Pixels):
            cells = np.stack([np.sort(random.permutation(drop.cells)[: drop.kept]) for random in randoms])
            inputs = inputs._replace(cells=torch.from_numpy(cells))
        sentences = [sentence for item in filled for sentence in item.sentences]
        return Batch(
            inputs=inputs,
            text=pack([[one for one in item.sentences if not one.frames] for item in filled]),
            excerpts=pack_excerpts([item.sentences for item in filled], self.image_processor.frames),
            keys=[item.key for item in filled],
            texts=[item.texts for item in filled],
            seeds=[int(random.integers(2**63)) for random in randoms],
            places=places,
            faults=faults,
            pairs=len(sentences),
            tokens=sum(len(one.tokens) for one in sentences),
            targets=sum(len(one.targets) - one.targets.count(IGNORE_INDEX) for one in sentences),
            unknown_tokens=sum(one.tokens.count(self.unknown_token) for one in sentences),
            truncated_tokens=sum(sentence.truncated_tokens for sentence in sentences),
        )

    def _item(self, epoch: int, place: int, random: np.random.Generator) -> _Item:
        sample = self.source.read(epoch, place)
        try:
            sentences = self.writer(sample.texts, random)
            inputs = self.image_processor(sample.media, random if self.augment else None)
        except BadSample as fault:
            raise BadSample(f"{sample.key}: {fault}") from None
        return _Item(sample.key, sample.texts, inputs, sentences)


def _as_it_is(batch: Any) -> Any:
    return batch


def _begin_worker(worker: int) -> None:
    gc.freeze()  # a collection would write to every object of the rank's, and so copy it
    _leave_signals_to_the_rank()


def _leave_signals_to_the_rank() -> None:
    """Launchers signal every descendant. A worker that died of it would bring its rank down before it has saved."""
    if not hasattr(signal, "sigwaitinfo"):  # macOS
        return
    numbers, rank = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}, os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def obey_only_the_rank() -> None:
        while signal.sigwaitinfo(numbers).si_pid != rank:
            pass
        os._exit(0)

    threading.Thread(target=obey_only_the_rank, daemon=True).start()
