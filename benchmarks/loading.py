"""One loader worker against stock webdataset, PIL and torchvision's float transforms, from tar to batch."""

import tempfile
from functools import partial
from pathlib import Path

import torch
import webdataset
from measure import compare, options, race
from peer import bert_sized_tokenizer
from photographs import write_shard
from torchvision import transforms

from vlp.data.loader import Loader, Share
from vlp.data.media.processor import SMALLEST_CROP, ImageProcessor
from vlp.data.shards.listing import Counted
from vlp.data.shards.source import ShardSource
from vlp.data.text.tokenizer import Tokenizer
from vlp.tasks.captioning.samples import CaptionProcessor

SAMPLES, BATCH = 1024, 64
THEIR_TOKENIZER = bert_sized_tokenizer()
OUR_TOKENIZER = Tokenizer.from_transformers(THEIR_TOKENIZER)


def stock(shard: Path) -> None:
    crop = transforms.RandomResizedCrop(224, (SMALLEST_CROP**2, 1), interpolation=transforms.InterpolationMode.BICUBIC)
    prepare = transforms.Compose([crop, transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)])
    samples = webdataset.WebDataset(str(shard), shardshuffle=False).shuffle(256).decode("pil").to_tuple("jpg", "txt")
    for _, captions in samples.map_tuple(prepare, None).batched(BATCH):
        THEIR_TOKENIZER(captions, padding=True, truncation=True, max_length=40, return_tensors="pt")


def ours(shard: Path) -> None:
    source = ShardSource([Counted(shard, SAMPLES)], BATCH, seed=0)
    captions = CaptionProcessor(OUR_TOKENIZER, 40, 5, 0.25)
    loader = Loader(source, ImageProcessor(224), captions, BATCH, Share(BATCH), augment=True)
    assert sum(batch.pairs for batch in loader.one_epoch()) == SAMPLES


if __name__ == "__main__":
    torch.set_num_threads(1)
    chosen = options(__doc__, ["256", "640"])
    for side in chosen.cases:
        with tempfile.TemporaryDirectory() as folder:
            write_shard(shard := Path(folder, "0.tar"), SAMPLES, int(side))
            times = race({"ours": partial(ours, shard), "peer": partial(stock, shard)}, chosen.rounds)
        compare(
            f"one loader worker, JPEGs of {side} pixels, against webdataset and torchvision",
            SAMPLES,
            times["ours"],
            times["peer"],
        )
