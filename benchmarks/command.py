"""The whole `deepspeed` command with the `base` preset, against its bare step on batches already on the device.

The weights are random and of the preset's sizes, so nothing is downloaded.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import transformers
from measure import DEVICE, ON_GPU, compare, options, seconds
from peer import bert_sized_tokenizer
from photographs import write_shard

from vlp.cli.settings import parse
from vlp.data.loader import Loader, PatchDrop, Share
from vlp.data.media.processor import ImageProcessor
from vlp.data.shards.listing import list_shards
from vlp.data.shards.source import ShardSource
from vlp.distributed.world import World
from vlp.kernels import compile_blocks
from vlp.models.build import new_network
from vlp.objectives.language_modelling import LanguageModelling
from vlp.recipes.pretrain import PretrainConfig
from vlp.tasks.captioning.samples import CaptionProcessor
from vlp.train.engines.accelerate import AccelerateEngine
from vlp.train.logging import read_history
from vlp.train.setup import make_trainable

STEPS, BATCH, MICRO_BATCH = (80, 1024, 128) if ON_GPU else (10, 32, 16)


def prepare(folder: Path, precision: str) -> list[str]:
    transformers.BertForMaskedLM(transformers.BertConfig()).save_pretrained(folder / "bert")
    bert_sized_tokenizer().save_pretrained(folder / "bert")
    write_shard(folder / "0.tar", 10 * BATCH, 256)
    return [
        "--config=base", f"--model.bert={folder / 'bert'}", "--model.tower_pretrained=false",
        f"--data.shards={folder / '0.tar'}",
        f"--train.steps={STEPS}", f"--train.batch_size={BATCH}", f"--train.micro_batch_size={MICRO_BATCH}",
        f"--train.precision={precision}", f"--train.log_every={STEPS // 10}", f"--output={folder / 'run'}",
    ]  # fmt: skip


def bare_rates(flags: list[str], rounds: int) -> list[float]:
    """Return the samples a second of plain torch with fused AdamW, with no DeepSpeed, no loop and no loading."""
    config = parse(PretrainConfig, "pretrain", "benchmark", flags)
    network, tokenizer = new_network(config.model)
    make_trainable(network, config.model)  # This sets the preset's dropout, and applies the fast kernels.
    if ON_GPU:
        compile_blocks(network)
    source = ShardSource(list_shards(config.data.shards or ""), BATCH, 0)
    captions = CaptionProcessor(tokenizer, 40, 5, 0.25)
    loader = Loader(source, ImageProcessor(224), captions, BATCH, Share(MICRO_BATCH), drop=PatchDrop(49, 24, STEPS))
    batches = [batch.to(DEVICE) for batch in next(loader.steps(0, 1))]
    engine = AccelerateEngine(LanguageModelling(network).train(), config.train, World(device=DEVICE))
    return [BATCH / seconds(lambda: engine.step(batches, 10 * BATCH, 1e-5)) for _ in range(1 + rounds)][1:]


if __name__ == "__main__":
    chosen = options(__doc__, ["base"])
    with tempfile.TemporaryDirectory() as scratch:
        flags = prepare(Path(scratch), chosen.precision)
        bare = bare_rates(flags, chosen.rounds)
        began = time.perf_counter()
        launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_gpus=1"]
        launcher.append(Path(__file__).parents[1] / "launch" / "pretrain.py")
        subprocess.run([*launcher, *flags], check=True, stdout=subprocess.DEVNULL)
        wall, lines = time.perf_counter() - began, read_history(Path(scratch, "run"))
        bare += bare_rates(flags, chosen.rounds)
    steady = lines[2:9]  # These come after warming up, and while patches are still dropped.
    rates = [line["samples_per_second"] for line in steady]
    waited = sum(line["data_wait_seconds"] for line in steady) / sum(line["seconds"] for line in steady)
    label = "the whole `deepspeed` command with `base`, against our own bare step"
    compare(label, 1, [1 / rate for rate in rates], [1 / statistics.median(bare)] * len(rates))
    print(f"it waits for data {waited:.1%} of the time; the bare step ranges from {min(bare):,.2f} to {max(bare):,.2f}")
    print(f"starting, saving and exporting, once a run: {wall - sum(line['seconds'] for line in lines):.0f} s")
