"""A recipe that is called from Python, as a notebook or a worker thread calls it."""

import asyncio
import io
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout

import pytest
import torch
from helpers import SMALL_MODEL, history

from vlp.cli.settings import parse
from vlp.distributed import watchdog
from vlp.distributed.world import World
from vlp.objectives.language_modelling import LanguageModelling
from vlp.recipes import coco
from vlp.recipes.finetune import finetune
from vlp.recipes.pretrain import PretrainConfig, pretrain
from vlp.train.run import open_run

SHORT = [*SMALL_MODEL, "--train.steps=3", "--train.batch_size=4", "--train.log_every=1", "--data.scenes=8"]


def run_pretraining(output):
    pretrain(parse(PretrainConfig, "pretrain", "vlp", [*SHORT, "--data.val_samples=1", f"--output={output}"]))


def run_finetuning(output):
    finetune(coco.RECIPE, parse(coco.Config, "coco", "vlp", [*SHORT, f"--output={output}"]))


@pytest.mark.parametrize("train", [run_pretraining, run_finetuning])
def test_a_notebook_cell_and_a_thread_give_the_same_run(train, tmp_path):
    async def cell():
        with torch.no_grad():
            train(tmp_path / "cell")

    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), ThreadPoolExecutor(1) as thread:
        thread.submit(train, tmp_path / "thread").result()
        asyncio.run(cell())
    assert history(tmp_path / "thread", "step") == [1, 2, 3]
    assert history(tmp_path / "cell") == history(tmp_path / "thread")


@pytest.fixture
def signal_in_first_step(monkeypatch):
    def arrange(number):
        forward, pending = LanguageModelling.forward, [number]

        def signalled_forward(objective, batch):
            if pending:
                signal.raise_signal(pending.pop())
            return forward(objective, batch)

        monkeypatch.setattr(LanguageModelling, "forward", signalled_forward)

    return arrange


def test_ctrl_c_saves_and_raises_keyboard_interrupt(signal_in_first_step, tmp_path):
    signal_in_first_step(signal.SIGINT)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        run_pretraining(tmp_path)
    assert signal.getsignal(signal.SIGINT) is handler
    assert [checkpoint.name for checkpoint in (tmp_path / "checkpoints").iterdir()] == ["step-00000001"]
    run_pretraining(tmp_path)
    assert history(tmp_path, "step") == [1, 2, 3]


def test_a_loop_that_an_error_left_open_does_not_end_the_process_later(tmp_path, monkeypatch):
    reasons, world = [], World()
    monkeypatch.setattr(watchdog, "_abort", reasons.append)
    with open_run(tmp_path, PretrainConfig(), {}, world):
        abandoned = world.watchdog.watched([1, 2])
        next(abandoned)
    world.watchdog.start(rank=0, timeout=1, heartbeats=None)
    time.sleep(1.5)
    assert reasons == []
