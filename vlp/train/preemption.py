"""Stopping a run on request. All ranks stop after the same step, whichever of them was asked."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TypeVar

import psutil

from vlp.distributed.world import World
from vlp.errors import STOPPED_STATUS, RunInterrupted
from vlp.system import STOP_FILE_VARIABLE

T = TypeVar("T")


class Stopped(BaseException):
    """The ranks have agreed to stop. This is no `Exception`, or an image decoder might take it for a damaged file."""


class StopRequest:
    """A request to stop: Ctrl-C, SIGTERM, SIGUSR1, a Slurm job's stop file, or the death of the launcher."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._signals: set[int] = set()
        self._is_fetching = False
        self._has_agreed = False
        self._has_signals = threading.current_thread() is threading.main_thread()
        self._launchers = {process: process.ppid() for process in _launched_processes()}

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take signals as requests to stop. Python allows that only on the main thread, so elsewhere do nothing."""
        handlers: dict[int, Callable[[int, object], None]]
        handlers = dict.fromkeys((signal.SIGINT, signal.SIGTERM, signal.SIGUSR1), self._note_signal)
        handlers[signal.SIGALRM] = self._vote_while_fetching
        before = {number: signal.signal(number, handler) for number, handler in handlers.items() if self._has_signals}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)  # A handler that was not set from Python is None.

    def fetch_unless_asked(
        self, fetch: Callable[[], T], count: Callable[[T], dict[str, float]]
    ) -> tuple[T, dict[str, float]]:
        """Return what `fetch` gives, and its counts summed over the ranks. Raise `Stopped` if any rank was asked to.

        The vote to stop shares an all-reduce with the counts. A rank that is still fetching votes once a second, from
        a timer, so a stalled loader cannot keep the run from saving.
        """
        self._is_fetching = True
        self._set_timer(1)
        try:
            fetched = fetch()
        finally:
            self._is_fetching = False
            self._set_timer(0)
        ballot = {"fetching": False} | count(fetched)
        totals = self._vote(ballot)
        while totals["fetching"]:
            totals = self._vote(ballot)
        return fetched, totals

    def exit(self, steps_taken: int) -> NoReturn:
        """End a run that has saved. Ctrl-C raises a `KeyboardInterrupt`, and any other request ends the process.

        A stop file is answered in the file and with status 0, since launchers take any other status for a failure.
        """
        if self._world.run_on_main_process(lambda: self._answer_stop_file(steps_taken)):
            raise SystemExit(0)
        if self._signals == {signal.SIGINT}:
            raise RunInterrupted from None
        raise SystemExit(STOPPED_STATUS)

    def _note_signal(self, number: int, _frame: object) -> None:
        self._signals.add(number)

    def _set_timer(self, seconds: int) -> None:
        if self._has_signals:
            signal.alarm(seconds)

    def _vote_while_fetching(self, _number: int, _frame: object) -> None:
        if self._is_fetching:
            self._vote({"fetching": True})
            self._set_timer(1)

    def _vote(self, numbers: dict[str, float]) -> dict[str, float]:
        # The agreement is remembered, since Python drops an exception that a signal raises within a finaliser.
        if not self._has_agreed:
            totals = self._world.total({"stop": self._is_asked()} | numbers)
            if not totals["stop"]:
                return totals
            self._has_agreed = True
        raise Stopped

    def _is_asked(self) -> bool:
        try:
            is_orphaned = any(process.ppid() != launcher for process, launcher in self._launchers.items())
        except psutil.NoSuchProcess:
            is_orphaned = True
        return bool(self._signals or is_orphaned or self._stop_file())

    def _answer_stop_file(self, steps_taken: int) -> bool:
        if file := self._stop_file():
            file.write_text(str(steps_taken))
        return file is not None

    def _stop_file(self) -> Path | None:
        name = os.environ.get(STOP_FILE_VARIABLE)
        return Path(name) if self._world.is_main_process and name and Path(name).exists() else None


def _launched_processes() -> list[psutil.Process]:
    """Return this process if a launcher started it. Under DeepSpeed, also return the node's own launcher between."""
    if "LOCAL_RANK" not in os.environ:
        return []
    rank, parent = psutil.Process(), psutil.Process(os.getppid())
    return [rank, parent] if "deepspeed.launcher.launch" in parent.cmdline() else [rank]
