"""What ranks do when they are told to stop, and when one of them is lost."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import (
    BIN,
    SMALL_MODEL,
    deepspeed,
    free_port,
    history,
    launch,
    logged_steps,
    started,
    two_ranks,
    wait_for,
    wait_until_gone,
    write_shapes_shards,
)

ENDLESS = [*SMALL_MODEL, "--train.steps=100000", "--train.save_every=100000", "--train.batch_size=8"]
ENDLESS += ["--train.log_every=1", "--train.threads=1"]


def assert_last_step_is_saved(output):
    (checkpoint,) = (output / "checkpoints").iterdir()
    assert checkpoint.name == f"step-{history(output, 'step')[-1]:08d}"


@pytest.mark.parametrize(("ranks", "number"), [(2, signal.SIGINT), (1, signal.SIGKILL)])
def test_ranks_save_and_stop_on_ctrl_c_or_when_the_launcher_is_gone(tmp_path, ranks, number):
    command = [*deepspeed(ranks), "launch/pretrain.py", *ENDLESS, "--data.workers=1", f"--output={tmp_path}"]
    with started(command, tmp_path, lines=2) as (launcher, family):
        launcher.send_signal(number)
        wait_until_gone(family)
    assert_last_step_is_saved(tmp_path)


def test_a_rank_that_waits_for_a_batch_still_saves_and_stops(tmp_path):
    shards = write_shapes_shards(tmp_path / "shards", [20])
    flags = [*ENDLESS, "--data.workers=1", f"--data.shards={shards}", f"--output={tmp_path / 'run'}"]
    with two_ranks("launch/pretrain.py", *flags) as ranks:
        wait_for(lambda: logged_steps(tmp_path / "run") >= 2)
        (worker,) = psutil.Process(ranks[1].pid).children()
        worker.suspend()
        try:
            steps = []
            wait_for(lambda: steps.append(logged_steps(tmp_path / "run")) or steps[-2:-1] == steps[-1:], pause=1)
            ranks[0].terminate()
            wait_for(lambda: list((tmp_path / "run").glob("checkpoints/step-*")), seconds=30)
        finally:
            worker.resume()
        assert [rank.wait(60) for rank in ranks] == [75, 75]
    assert_last_step_is_saved(tmp_path / "run")


@pytest.mark.parametrize(
    ("fault", "survivor", "words"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", 0, "has lost another rank"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", 0, "was silent for 3 s"),
        ("[time.sleep(600) for _ in world.watchdog.watched([1])]", 1, "stuck on one batch for 3 s"),
    ],
    ids=["dies", "freezes", "hangs"],
)
def test_the_job_ends_when_one_rank(fault, survivor, words):
    program = "import os, signal, time\nfrom vlp.distributed.world import World\nworld = World.join(1, 3)\n"
    with two_ranks("-c", f"{program}world.gather([])\nif world.rank: {fault}\nworld.gather([])") as ranks:
        assert ranks[0].wait(90) == 1
        assert words in ranks[survivor].stderr.read()


def test_ranks_wait_past_the_time_out_for_one_that_is_working():
    program = """
import sys, time
from vlp.distributed.world import World
world = World.join(1, 3)
assert world.run_on_main_process(lambda: time.sleep(5) or "counted") == "counted"
for _ in world.watchdog.watched([1]):  # This is a step, with a validation in which rank 0 is the slower.
    for _ in world.watchdog.watched(range(10 * world.is_main_process)):
        time.sleep(0.5)
    print(world.gather([world.rank]), file=sys.stderr)
"""
    with two_ranks("-c", program) as ranks:
        assert [rank.wait(90) for rank in ranks] == [0, 0]
        assert json.loads(ranks[1].stderr.read().splitlines()[-1]) == [0, 1]


@pytest.mark.acceptance
def test_two_nodes_of_a_deepspeed_hostfile(tmp_path):
    (tmp_path / "hosts").write_text("north slots=1\nsouth slots=1\n")
    launcher = [BIN / "deepspeed", f"--hostfile={tmp_path / 'hosts'}", "--no_ssh", "--master_addr=127.0.0.1"]
    launcher.append(f"--master_port={free_port()}")
    recipe = ["launch/pretrain.py", *ENDLESS, "--train.steps=3", f"--output={tmp_path / 'run'}"]
    with ThreadPoolExecutor(2) as nodes:
        first, _ = nodes.map(lambda node: launch(*launcher, f"--node_rank={node}", *recipe), range(2))
    assert "2 × cpu" in first.stderr
    assert history(tmp_path / "run", "samples") == [8, 16, 24]


@pytest.mark.acceptance
def test_fetched_weights_serve_a_run_with_no_network(tmp_path):
    flags = ["--model.bert=sentence-transformers/all-MiniLM-L6-v2", "--model.tower=resnet18.a1_in1k"]
    flags += [
        "--model.tower_pretrained=true",
        "--train.steps=1",
        "--data.val_samples=1",
        f"--output={tmp_path / 'run'}",
    ]
    offline = ["env", f"HF_HOME={tmp_path}", f"HF_HUB_CACHE={tmp_path}/hub", "HF_HUB_OFFLINE=1"]
    assert "cannot load" in launch(*offline, "vlp", "pretrain", *flags, check=False).stderr
    launch(*offline[:-1], "vlp", "fetch", *flags)
    launch(*offline, "vlp", "pretrain", *flags)
