import gc
import multiprocessing
from collections import UserDict
from functools import partial

import psutil
import pytest
import torch
from helpers import write_shapes_shards

from vlp.data.loader import Loader, PatchDrop, Share
from vlp.data.media.processor import ImageProcessor
from vlp.data.media.sources import Deferred
from vlp.data.sample import ListSource, Sample
from vlp.data.shapes.samples import Shapes
from vlp.data.shards.listing import list_shards
from vlp.data.shards.source import ShardSource
from vlp.data.text.tokenizer import Tokenizer
from vlp.tasks.captioning.samples import CaptionProcessor

COUNTS, BATCH, STEPS = [17, 6], 6, 8  # This makes two epochs.
TOKENIZER = Tokenizer.from_texts(caption.text for sample in Shapes("train", 50) for caption in sample.texts)


def loader(folder, share):
    text_processor = CaptionProcessor(TOKENIZER, 40, per_image=2, bidirectional_share=0.25)
    source = ShardSource(list_shards(str(folder)), BATCH, seed=3)
    drop = PatchDrop(4, 2, until_step=6)
    return Loader(source, ImageProcessor(16), text_processor, BATCH, share, seed=3, augment=True, drop=drop)


def steps_seen(folder, ranks=1, workers=0, micro_batch_size=BATCH, first=0):
    """Return each sample's number, pixels, kept patches and tokens, step by step."""
    by_rank = [
        loader(folder, Share(micro_batch_size, rank, ranks, workers)).steps(first, STEPS) for rank in range(ranks)
    ]
    return [
        [
            (
                int(key.rpartition(":")[2]),
                batch.inputs.values[row].tolist(),
                None if batch.inputs.kept_patches is None else batch.inputs.kept_patches[row].tolist(),
                batch.text.tokens[batch.text.rows[row][batch.text.sequence_ids[row] >= 0]].tolist(),
            )
            for batches in step
            for batch in batches
            for row, key in enumerate(batch.keys)
            if key
        ]
        for step in zip(*by_rank, strict=True)
    ]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shapes_shards(tmp_path_factory.mktemp("shards"), COUNTS)


def test_each_sample_is_seen_once_an_epoch_in_a_new_order(shards):
    steps = steps_seen(shards)
    first, second = ([sample[0] for step in half for sample in step] for half in (steps[:4], steps[4:]))
    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second


@pytest.mark.parametrize(
    ("ranks", "workers", "micro_batch_size"), [(2, 0, 6), (1, 2, 2), (4, 0, 1), (8, 0, 6), (2, 3, 2)]
)
def test_steps_are_the_same_for_any_ranks_workers_and_accumulation(shards, ranks, workers, micro_batch_size):
    assert steps_seen(shards, ranks, workers, micro_batch_size) == steps_seen(shards)


def test_starting_at_a_step_gives_the_very_next_sample(shards):
    assert steps_seen(shards, first=3) == steps_seen(shards)[3:]


def test_the_last_steps_see_every_patch(shards):
    assert [step[0][2] is None for step in steps_seen(shards)] == [False] * 6 + [True] * 2


def test_a_bad_sample_is_named_and_nothing_after_it_shifts(shards, tmp_path):
    dirty = write_shapes_shards(tmp_path, COUNTS, broken={4})
    assert steps_seen(dirty) == [[sample for sample in step if sample[0] != 4] for step in steps_seen(shards)]
    (fault,) = [fault for batch in loader(dirty, Share(BATCH)).one_epoch() for fault in batch.faults]
    assert "00000.tar:4: not an image" in fault


def test_images_travel_as_bytes(shards):
    assert next(loader(shards, Share(BATCH)).one_epoch()).inputs.values.dtype == torch.uint8


def test_workers_do_not_each_grow_a_copy_of_the_annotations():
    def growth(source):
        """Return how much private memory a forked process gains by reading the second half of the samples."""
        reader, writer = multiprocessing.Pipe()

        def read_all():
            gc.freeze()
            places = range(half := len(source) // 2, len(source))
            words = sum(len(source.read(0, place).texts) for place in range(half))
            before = psutil.Process().memory_full_info().uss
            words += sum(len(text) for place in places for text in source.read(0, place).texts)
            writer.send((words, psutil.Process().memory_full_info().uss - before))

        (child := multiprocessing.get_context("fork").Process(target=read_all)).start()
        child.join()
        return reader.recv()

    table = UserDict(shared=lambda: None)
    samples = [
        Sample(n, Deferred(partial(table.get, f"{n}.jpg")), tuple(f"{n} {k} " * 20 for k in range(5)))
        for n in range(60_000)
    ]
    source = ListSource(samples)
    words, plain = growth(source)
    source.before_fork()
    assert source.read(0, 7).media.read.func.__self__ is table
    assert source.read(0, 7)[::2] == samples[7][::2]
    same, compact = growth(source)
    assert same == words
    assert compact < plain / 5
