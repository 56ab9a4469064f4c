"""A real Slurm cluster of two nodes, in a network namespace that has only the loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import ROOT, environment, wait_for

CONFIGURATION = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
NodeName=north NodeHostname={host} NodeAddr=127.0.0.1 Port=7101 CPUs=4 Gres=gpu:4
NodeName=south NodeHostname={host} NodeAddr=127.0.0.1 Port=7102 CPUs=4 Gres=gpu:4
PartitionName=both Nodes=north,south Default=YES
"""


class Cluster:
    def __init__(self, home, stack):
        self._home, self._stack, self._inside = home, stack, []
        self._environment = environment(SLURM_CONF=str(home / "slurm.conf"))
        (home / "slurm.conf").write_text(CONFIGURATION.format(home=home, host=socket.gethostname().partition(".")[0]))
        for index in range(4):  # Slurm deals out these stand-ins as it would GPUs.
            (home / f"gpu{index}").symlink_to(os.devnull)
        (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-3]\n")

    def start(self):
        keeper = self._daemon("unshare", "--net", "sleep", "infinity")
        namespace = Path(f"/proc/{keeper.pid}/ns/net")
        wait_for(lambda: namespace.readlink() != Path("/proc/self/ns/net").readlink(), seconds=10)
        self._inside = ["nsenter", f"--net={namespace}"]
        self.run("ip", "link", "set", "lo", "up")
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # With 127.0.0.1 alone, no name resolves.
        files = {name: self._home / f"munge.{name}" for name in ("key", "pid", "seed")}
        self.run("mungekey", "--create", "--keyfile", files["key"])
        options = (f"--{name}-file={path}" for name, path in files.items())
        self._daemon("munged", "--foreground", "--force", f"--socket={self._home}/munge", *options)
        wait_for((self._home / "munge").exists, seconds=10)
        self._daemon("slurmctld", "-D")
        for node in ("north", "south"):
            self._daemon("slurmd", "-D", "-N", node)
        wait_for(lambda: self.run("sinfo", "--noheader", "--format=%D %T") == "2 idle", seconds=60, pause=0.2)
        self._stack.callback(self._cancel_all)

    def run(self, *command, folder=None):
        command = list(map(str, [*self._inside, *command]))
        return subprocess.check_output(command, env=self._environment, cwd=folder, text=True).strip()

    def submit(self, folder, options, script, *flags):
        """Submit a job script, and return the job's id. Its log is `folder/log`."""
        folder.mkdir(exist_ok=True)
        sbatch = ["sbatch", "--parsable", "--output=log", *options]
        return self.run(*sbatch, ROOT / "launch" / script, *flags, "--output=run", folder=folder)

    def outcome(self, job):
        """Wait for a job to end, and return its state, its exit status and its number of restarts."""
        wait_for(lambda: not self.run("squeue", "--noheader", f"--jobs={job}"), seconds=900, pause=0.3)
        facts = dict(fact.partition("=")[::2] for fact in self.run("scontrol", "show", "job", job).split())
        return facts["JobState"], facts["ExitCode"], int(facts["Restarts"])

    def _daemon(self, *command):
        process = subprocess.Popen([*self._inside, *command], env=self._environment, stderr=subprocess.DEVNULL)
        self._stack.callback(process.wait)
        self._stack.callback(process.terminate)
        return process

    def _cancel_all(self):
        self.run("scancel", "--partition=both")
        wait_for(lambda: not self.run("squeue", "--noheader"), seconds=90, pause=0.3)


@pytest.fixture(scope="session")
def slurm():
    if os.getuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged", "ip"))):
        pytest.skip("needs root, and Slurm as .ci/run installs it")
    if subprocess.run(["unshare", "--net", "true"], check=False).returncode:
        pytest.skip("needs the right to make a network namespace")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # A socket's path must be short.
        home.chmod(0o755)
        cluster = Cluster(home, stack)
        cluster.start()
        yield cluster
