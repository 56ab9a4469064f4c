"""A run's output folder: whose it is, and how far it has come."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from vlp.data.redact import redacted
from vlp.errors import UserError
from vlp.settings import fixed_settings
from vlp.system import locked, write_atomically
from vlp.train.checkpoints import Checkpoint, list_checkpoints, newest_good_checkpoint
from vlp.train.world import World

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RECORD = "run.json"
_RESULTS = ("config.yaml", "metrics.jsonl", "checkpoints", "model", "model.safetensors", "scores.json", "report.html")


@dataclass(frozen=True)
class Run:
    folder: Path
    world: World
    finished: bool
    checkpoint: Checkpoint | None

    def finish(self) -> None:
        record = self.folder / _RECORD
        self.world.by_leader(lambda: _write_json(record, json.loads(record.read_bytes()) | {"finished": True}))


@contextmanager
def open_run(folder: Path, config: Any, data: dict[str, str], world: World) -> Iterator[Run]:
    """Claim the folder for a new run, or for the same run again.

    `data` says, by flag, what the data is wherever it lies. It must match, like every setting that is not `free`.
    """
    with ExitStack() as held:

        def claim() -> tuple[bool, Checkpoint | None]:
            settings = _plain(fixed_settings(config) | data)
            _check_owner(folder, settings)  # before anything is written into it
            held.enter_context(locked(folder))
            if _check_owner(folder, settings):
                log.info("%s is already finished; nothing was changed", folder)
                return True, None
            checkpoint = newest_good_checkpoint(folder / "checkpoints")
            _write_json(folder / _RECORD, {"format_version": FORMAT_VERSION, "finished": False, "settings": settings})
            as_yaml = yaml.safe_dump(_without_credentials(_plain(asdict(config))), sort_keys=False, allow_unicode=True)
            write_atomically(folder / "config.yaml", as_yaml.encode())
            return False, checkpoint

        yield Run(folder, world, *world.by_leader(claim))


def _check_owner(folder: Path, settings: dict[str, Any]) -> bool:
    """Refuse a folder that holds another run's work. Returns whether this run is finished."""
    if not (folder / _RECORD).exists():
        if found := [name for name in _RESULTS if (folder / name).exists()]:
            raise UserError(f"{folder} already holds {found[0]}, which is not this run's; choose another --output")
        return False
    try:
        record = json.loads((folder / _RECORD).read_bytes())
    except ValueError:
        raise UserError(f"{folder / _RECORD} is damaged; restore it, or choose another --output") from None
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer vlp (format {record['format_version']}); upgrade vlp")
    before = record["settings"]
    changed = [flag for flag in before if settings.get(flag, before[flag]) != before[flag]]
    if changed and _has_begun(folder):
        changes = "; ".join(f"{flag} was {before[flag]} and is now {settings.get(flag)}" for flag in changed[:4])
        raise UserError(f"{folder} holds another run: {changes}. Use its settings to resume, or another --output")
    return bool(record["finished"])


def _has_begun(folder: Path) -> bool:
    """A run that failed before its first step has left nothing to protect."""
    metrics = folder / "metrics.jsonl"
    has_lines = metrics.exists() and metrics.stat().st_size > 0
    return has_lines or (folder / "model").exists() or bool(list_checkpoints(folder / "checkpoints"))


def _without_credentials(settings: dict[str, Any]) -> dict[str, Any]:
    data = {name: redacted(value) if isinstance(value, str) else value for name, value in settings["data"].items()}
    return settings | {"data": data}


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=1).encode())
