"""Checkpoints. Each is a model's folder, with Adam's moments and the run's progress added.

Tensors are stored whole and by parameter name, so any engine and any number of ranks can resume from one.
"""

import json
import logging
import shutil
import zlib
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from vlp.errors import UserError
from vlp.formats import format_version
from vlp.system import flush_to_disk

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # Version 1 has other names for its tensors, which `vlp.pretrained.store` converts.
MOMENTS_FILE = "optimizer.safetensors"
_STATE_FILE = "state.json"

Files = dict[str, bytes | dict[str, Tensor]]


@dataclass
class Progress:
    """A run's state, apart from its weights and moments. The position in the data follows from the step."""

    step: int = 0
    skipped_steps: int = 0  # Their gradient was not finite.
    samples: int = 0
    bad_samples: int = 0
    best_score: float | None = None
    best_step: int | None = None


class Checkpoint(NamedTuple):
    folder: Path
    progress: Progress


def save_checkpoint(root: Path, progress: Progress, files: Files, keep: int) -> None:
    """Save a checkpoint, and keep the newest `keep`. It gets its name only when it is whole and on disk."""
    partial = _write_folder(root / ".partial", files)
    state = {"format_version": FORMAT_VERSION, "progress": asdict(progress), "checksums": _checksums(partial)}
    (partial / _STATE_FILE).write_text(json.dumps(state, indent=1))
    flush_to_disk(partial / _STATE_FILE)
    flush_to_disk(partial)
    partial.rename(root / f"step-{progress.step:08d}")
    flush_to_disk(root)
    for old in list_checkpoints(root)[:-keep]:
        _prune(old, {*files, _STATE_FILE})


def _prune(folder: Path, our_names: set[str]) -> None:
    """Delete a checkpoint's own files. Anything else that was put in its folder stays there."""
    if all(path.name in our_names for path in folder.iterdir()):
        shutil.rmtree(folder.rename(folder.with_name(".partial")))
        return
    for name in sorted(our_names, key=lambda name: name == _STATE_FILE):
        (folder / name).unlink(missing_ok=True)
    log.info("Pruned the checkpoint in %s, and left the other files there", folder)


def save_model(folder: Path, files: Files) -> None:
    """Save a model over the one before, a file at a time. `config.json` marks a folder as a model, so it goes last."""
    partial = _write_folder(folder.with_name(".partial"), files)
    folder.mkdir(exist_ok=True)
    for name in sorted(files, key=lambda name: name == "config.json"):
        (partial / name).replace(folder / name)
    flush_to_disk(folder)
    partial.rmdir()


def list_checkpoints(root: Path) -> list[Path]:
    """Return the checkpoints' folders, oldest first. A pruned one that still holds a user's files is left out."""
    return [folder for folder in _step_folders(root) if (folder / _STATE_FILE).exists()]


def _step_folders(root: Path) -> list[Path]:
    return sorted(root.glob("step-" + "[0-9]" * 8))


def newest_good_checkpoint(root: Path) -> Checkpoint | None:
    """Return the newest checkpoint that is whole. Damaged ones that are newer are logged and moved aside."""
    damaged: list[Path] = []
    for folder in reversed(_step_folders(root)):
        if progress := _verified_progress(folder):
            for bad in damaged:
                log.warning("%s is damaged; going back to %s", bad, folder.name)
                _move_aside(bad)
            return Checkpoint(folder, progress)
        damaged.append(folder)
    if damaged:
        raise UserError(f"every checkpoint in {root} is damaged; restore one, or delete them to start again")
    return None


def _move_aside(folder: Path) -> None:
    """Give a damaged checkpoint a name that is still free."""
    aside = folder.with_name(f"damaged-{folder.name}")
    numbers = count(2)
    while aside.exists():
        aside = folder.with_name(f"damaged-{folder.name}-{next(numbers)}")
    folder.rename(aside)


def _verified_progress(folder: Path) -> Progress | None:
    """Return a checkpoint's progress, or None if any of its files is damaged."""
    try:
        state = json.loads((folder / _STATE_FILE).read_bytes())
        format_version(state, FORMAT_VERSION, folder)
        progress = Progress(**state["progress"])
        is_whole = all(_checksum(folder / name) == checksum for name, checksum in state["checksums"].items())
        return progress if is_whole and folder.name == f"step-{progress.step:08d}" else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _write_folder(folder: Path, files: Files) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir(parents=True)
        for name, content in files.items():
            if isinstance(content, bytes):
                (folder / name).write_bytes(content)
            else:
                save_file({key: value.contiguous() for key, value in content.items()}, folder / name)
                (folder / name).chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask.
            flush_to_disk(folder / name)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        remedy = "make room, and the same command goes on from the last good checkpoint"
        raise UserError(f"cannot save in {folder.parent} ({error}); {remedy}") from None
    return folder


def _checksums(folder: Path) -> dict[str, int]:
    return {file.name: _checksum(file) for file in sorted(folder.iterdir())}


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum
