"""The batch script's part: start the nodes, have the run save before the time limit, and requeue."""

import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from vlp.errors import UserError
from vlp.system import STOP_FILE_VARIABLE

log = logging.getLogger(__name__)

MAX_FRUITLESS_STARTS = 5
_SECONDS_TO_REQUEUE = 20
# Through these variables `srun` would inherit how the job's GPUs are dealt to tasks, and give our task only one share.
_TASK_LAYOUT = re.compile(r"SLURM_(NTASKS_PER_\w+|(GPUS|TRES)_PER_(TASK|SOCKET)|(GPU|TRES)_BIND)")


def run_job(arguments: list[str]) -> None:
    """Run `vlp ARGUMENTS` on all of this job's nodes."""
    if "SLURM_JOB_ID" not in os.environ or "SLURMD_NODENAME" not in os.environ:
        raise UserError("this runs within a Slurm job; submit launch/pretrain.sbatch or finetune.sbatch with `sbatch`")
    job = os.environ["SLURM_JOB_ID"]
    state_folder = Path(f".vlp-job-{job}").resolve()  # This outlasts a requeue.
    state_folder.mkdir(exist_ok=True)
    stop_file = state_folder / "stop"
    stop_file.unlink(missing_ok=True)
    signal.signal(signal.SIGUSR1, lambda *_: stop_file.touch())
    signal.signal(signal.SIGTERM, lambda *_: None)  # On `scancel` the ranks get it too, and need time to save.
    status = _run_nodes(arguments, stop_file)

    steps_taken = stop_file.read_text() if stop_file.exists() else ""
    if status is None or (status == 0 and steps_taken):
        _requeue(job, state_folder, saved_a_step=steps_taken not in ("", "0"))
        return
    shutil.rmtree(state_folder)
    if status:
        raise UserError(f"job {job} did not finish, and is not requeued; the log above says why")


def _run_nodes(arguments: list[str], stop_file: Path) -> int | None:
    """Return the run's exit status, or None if it was asked to stop and is still busy when the time is nearly up."""
    here = os.environ["SLURMD_NODENAME"]
    hosts = sorted(_scontrol("show", "hostnames").split(), key=lambda host: host != here)
    address = re.search(r"NodeAddr=(\S+)", _scontrol("show", "node", here))
    with socket.socket() as reserved:  # While it is bound, no other job gets this port, but torchrun can listen.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("", 0))
        rendezvous = [",".join(hosts), address[1] if address else here, str(reserved.getsockname()[1])]
        command = [sys.executable, "-m", "vlp.slurm.node", *rendezvous, *arguments]
        step = start_on_each_node(command, {STOP_FILE_VARIABLE: str(stop_file)})
        while not (stop_file.exists() and time.time() > _time_limit(stop_file) - _SECONDS_TO_REQUEUE):
            with suppress(subprocess.TimeoutExpired):
                return step.wait(1)
    return None


def start_on_each_node(command: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    """Start one task on each node, with all of the job's GPUs and cores there, however `sbatch` was asked for them."""
    nodes = os.environ["SLURM_JOB_NUM_NODES"]
    inherited = {name: value for name, value in os.environ.items() if not _TASK_LAYOUT.fullmatch(name)}
    layout = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--whole", "--cpu-bind=none"]
    srun = ["srun", *layout, *_all_gpus(), "--kill-on-bad-exit", "--export=ALL"]
    return subprocess.Popen([*srun, *command], env=inherited | variables)


def _all_gpus() -> list[str]:
    """Return the option that asks for all of the job's GPUs, if Slurm would otherwise apply --gpus-per-task."""
    job = _scontrol("show", "job", "--details", os.environ["SLURM_JOB_ID"])
    allocated = re.search(r"\bJOB_GRES=(\S+)", job)
    if not (allocated and re.search(r"\bTresPerTask=\S*gpu", job)):
        return []
    counts = re.findall(r"\bgpu(?::[^:,]+)?:(\d+)(?=,|\(|$)", allocated[1])  # As in "gpu:8" or "gpu:a100:8,nic:2".
    return [f"--gpus={sum(map(int, counts))}"]


def _time_limit(stop_file: Path) -> float:
    """Return when the job ends. Slurm before 23.02 does not say, so there assume the shipped scripts' 180 s warning."""
    return float(os.environ.get("SLURM_JOB_END_TIME") or stop_file.stat().st_mtime + 180)


def _requeue(job: str, state_folder: Path, saved_a_step: bool) -> None:
    """Requeue the job, unless too many starts in a row have saved no step."""
    count_file = state_folder / "fruitless"
    earlier = int(count_file.read_text()) if count_file.exists() else 0
    fruitless = 0 if saved_a_step else earlier + 1
    if fruitless >= MAX_FRUITLESS_STARTS:
        shutil.rmtree(state_folder)
        raise UserError(
            f"job {job} ran out of time {fruitless} times in a row with no step saved; give a longer --time"
        )
    count_file.write_text(str(fruitless))
    log.info("Requeueing job %s, which will go on from its last checkpoint", job)
    _scontrol("requeue", job)


def _scontrol(*arguments: str) -> str:
    done = subprocess.run(["scontrol", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(f"`scontrol {' '.join(arguments)}` failed: {done.stderr}")
    return done.stdout
