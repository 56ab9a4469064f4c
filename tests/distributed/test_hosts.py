"""Two hosts as Debian and Ubuntu set them up, where each host's own name resolves to 127.0.1.1."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import ROOT, SMALL_MODEL, environment, history, wait_for

ADDRESSES = {"north": "10.77.0.1", "south": "10.77.0.2"}

# The ranks begin with fewer open files allowed than a large job needs.
RANK_PROGRAM = """
import json, resource, torch
from vlp.distributed.world import World
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
world = World.join(threads=1)
torch.distributed.all_reduce(total := torch.tensor(1 + world.rank))
print(json.dumps([world.gather([world.rank]), total.item(), resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 256]))
"""


def start_host(name, folder, stack):
    """Return the id of a process that has its own network, host name and /etc/hosts."""
    hosts = {"localhost": "127.0.0.1"} | ADDRESSES | {name: "127.0.1.1"}
    (folder / name).write_text("".join(f"{address} {host}\n" for host, address in hosts.items()))
    script = f'hostname {name} && mount --bind "$0" /etc/hosts && ip link set lo up && exec sleep infinity'
    keeper = stack.enter_context(
        subprocess.Popen(["unshare", "--net", "--uts", "--mount", "sh", "-c", script, folder / name])
    )
    stack.callback(keeper.kill)
    wait_for(lambda: Path(f"/proc/{keeper.pid}/comm").read_text() == "sleep\n", seconds=10)
    return keeper.pid


@pytest.fixture
def hosts(tmp_path):
    """Give, for each host, the words that run a command on it. A virtual cable joins the two, and nothing else."""
    if os.getuid() or not shutil.which("ip") or subprocess.run(["unshare", "-num", "true"], check=False).returncode:
        pytest.skip("needs root, iproute2 and the right to make namespaces")
    with ExitStack() as stack:
        keepers = {name: start_host(name, tmp_path, stack) for name in ADDRESSES}
        inside = {
            name: ["nsenter", f"--target={pid}", "-n", "-u", "-m", f"--wd={ROOT}"] for name, pid in keepers.items()
        }
        cable = f"ip link add name to-north type veth peer name to-south netns {keepers['south']}"
        subprocess.run([*inside["north"], *cable.split()], check=True)
        for name, address in ADDRESSES.items():
            script = f"ip address add {address}/24 dev to-{name} && ip link set to-{name} up"
            subprocess.run([*inside[name], "sh", "-c", script], check=True)
        yield inside


def run_on_both(commands):
    """Run each host's command with its variables, and return what each printed and logged."""
    with ExitStack() as stack:
        processes = []
        for command, variables in commands:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            processes.append(stack.enter_context(subprocess.Popen(command, env=environment(**variables), **pipes)))
            stack.callback(processes[-1].terminate)
        outputs = [process.communicate(timeout=180) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    return outputs


def test_two_hosts_connect_by_the_first_ones_name_and_may_open_many_files(hosts):
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "north", "MASTER_PORT": "29500"}
    outputs = run_on_both(
        ([*inside, sys.executable, "-c", RANK_PROGRAM], place | {"RANK": str(rank)})
        for rank, inside in enumerate(hosts.values())
    )
    assert [json.loads(printed) for printed, _ in outputs] == [[[0, 1], 3, True]] * 2


@pytest.mark.acceptance
@pytest.mark.parametrize("node_address", ["north", ADDRESSES["north"]])
def test_slurms_node_program_trains_on_two_hosts(hosts, tmp_path, node_address):
    node = [sys.executable, "-m", "vlp.slurm.node", "north,south", node_address, "29500"]
    recipe = ["pretrain", *SMALL_MODEL, "--train.steps=2", "--data.val_samples=4", f"--output={tmp_path / 'run'}"]
    variables = {"VLP_RANKS_PER_NODE": "2"}
    (_, log), _ = run_on_both(
        ([*inside, *node, *recipe], variables | {"SLURMD_NODENAME": name}) for name, inside in hosts.items()
    )
    assert "4 × cpu" in log
    assert history(tmp_path / "run", "step") == [2]
