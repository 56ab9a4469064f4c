"""How all ranks come to stop at the same step, whichever of them is asked to and whether or not it has its batch."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TypeVar

import psutil

from vlp.distributed.world import World
from vlp.system import STOP_FILE_VARIABLE

T = TypeVar("T")

STOPPED = 75  # the exit status of a run that saved and can go on: EX_TEMPFAIL


class Stopped(BaseException):
    """Like KeyboardInterrupt, it may be raised in the midst of a decoder, which must not take it for damage."""


class StopRequest:
    """Made by SIGTERM, SIGUSR1, Ctrl-C, a Slurm job's stop file, or a launcher's going without passing them on."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._signalled = self._fetching = self._agreed = False
        self._parents = {process: process.ppid() for process in _launched()}

    @contextmanager
    def listening(self) -> Iterator[None]:
        handlers = dict.fromkeys((signal.SIGINT, signal.SIGTERM, signal.SIGUSR1), self._note)
        handlers[signal.SIGALRM] = self._vote_while_fetching
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def unless_asked(
        self, fetch: Callable[[], T], count: Callable[[T], dict[str, float]]
    ) -> tuple[T, dict[str, float]]:
        """What `fetch` gives, and its counts summed over the ranks; or `Stopped`, on every rank.

        The vote travels with the counts. A rank that is still fetching votes once a second, from a timer.
        """
        self._fetching = True
        signal.alarm(1)
        try:
            fetched = fetch()
        finally:
            self._fetching = False
            signal.alarm(0)
        counts = count(fetched)
        while (totals := self._vote({"fetching": False} | counts))["fetching"]:
            pass
        return fetched, totals

    def exit(self, steps_taken: int) -> NoReturn:
        """The answer to a stop file goes into it, since launchers take any status but 0 for a failure."""
        answered = self._world.run_on_main_process(
            lambda: (file := self._stop_file()) and file.write_text(str(steps_taken))
        )
        raise SystemExit(0 if answered else STOPPED)

    def _note(self, *_: object) -> None:
        self._signalled = True

    def _vote_while_fetching(self, *_: object) -> None:
        if self._fetching:
            self._vote({"fetching": True})
            signal.alarm(1)

    def _vote(self, numbers: dict[str, float]) -> dict[str, float]:
        if not self._agreed:  # Python drops an exception that is raised within a finaliser
            totals = self._world.total({"stop": self._is_asked()} | numbers)
            if not totals["stop"]:
                return totals
            self._agreed = True
        raise Stopped

    def _is_asked(self) -> bool:
        try:
            orphaned = any(process.ppid() != parent for process, parent in self._parents.items())
        except psutil.NoSuchProcess:
            orphaned = True
        return self._signalled or orphaned or bool(self._stop_file())

    def _stop_file(self) -> Path | None:
        name = os.environ.get(STOP_FILE_VARIABLE)
        return Path(name) if self._world.is_main_process and name and Path(name).exists() else None


def _launched() -> list[psutil.Process]:
    """The processes whose parent is a launcher. DeepSpeed's starts the ranks through a second one on each node."""
    if "LOCAL_RANK" not in os.environ:
        return []
    rank, parent = psutil.Process(), psutil.Process(os.getppid())
    return [rank, parent] if "deepspeed.launcher.launch" in parent.cmdline() else [rank]
