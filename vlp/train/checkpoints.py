"""Checkpoints: a model's folder, plus Adam's moments and the run's progress. One format for any engine and ranks."""

import json
import logging
import shutil
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from vlp.errors import UserError
from vlp.system import flush_to_disk

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MOMENTS_FILE = "optimizer.safetensors"
_STATE_FILE = "state.json"

Files = dict[str, bytes | dict[str, Tensor]]


@dataclass
class Progress:
    """With the weights and moments, all of a run's state: the data's position follows from the step."""

    step: int = 0
    skipped_steps: int = 0  # whose gradient was not finite
    samples: int = 0
    bad_samples: int = 0
    best_score: float | None = None
    best_step: int | None = None


class Checkpoint(NamedTuple):
    folder: Path
    progress: Progress


def save_checkpoint(root: Path, progress: Progress, files: Files, keep: int) -> None:
    """It gets its name only when it is whole and on disk, and older ones go only after that."""
    partial = _written(root / ".partial", files)
    state = {"format_version": FORMAT_VERSION, "progress": asdict(progress), "checksums": _checksums(partial)}
    (partial / _STATE_FILE).write_text(json.dumps(state, indent=1))
    flush_to_disk(partial / _STATE_FILE)
    flush_to_disk(partial)
    partial.rename(root / f"step-{progress.step:08d}")
    flush_to_disk(root)
    for old in list_checkpoints(root)[:-keep]:
        shutil.rmtree(old.rename(partial))


def save_model(folder: Path, files: Files) -> None:
    """Only the weights differ from one save to the next, and `config.json`, which marks a model, arrives last."""
    partial = _written(folder.with_name(".partial"), files)
    folder.mkdir(exist_ok=True)
    for name in sorted(files, key=lambda name: name == "config.json"):
        (partial / name).replace(folder / name)
    flush_to_disk(folder)
    partial.rmdir()


def list_checkpoints(root: Path) -> list[Path]:
    """Oldest first."""
    return sorted(root.glob("step-" + "[0-9]" * 8))


def newest_good_checkpoint(root: Path) -> Checkpoint | None:
    """Newer, damaged ones are named and moved aside."""
    damaged: list[Path] = []
    for folder in reversed(list_checkpoints(root)):
        if progress := _verified_progress(folder):
            for bad in damaged:
                log.warning("%s is damaged; going back to %s", bad, folder.name)
                aside = bad.with_name(f"damaged-{bad.name}")
                shutil.rmtree(aside, ignore_errors=True)
                bad.rename(aside)
            return Checkpoint(folder, progress)
        damaged.append(folder)
    if damaged:
        raise UserError(f"every checkpoint in {root} is damaged; restore one, or delete them to start again")
    return None


def _verified_progress(folder: Path) -> Progress | None:
    try:
        state = json.loads((folder / _STATE_FILE).read_bytes())
        if state["format_version"] > FORMAT_VERSION:
            raise UserError(f"{folder} was written by a newer vlp (format {state['format_version']}); upgrade vlp")
        progress = Progress(**state["progress"])
        whole = all(_checksum(folder / name) == checksum for name, checksum in state["checksums"].items())
        return progress if whole and folder.name == f"step-{progress.step:08d}" else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _written(folder: Path, files: Files) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        folder.mkdir(parents=True)
        for name, content in files.items():
            if isinstance(content, bytes):
                (folder / name).write_bytes(content)
            else:
                save_file({key: value.contiguous() for key, value in content.items()}, folder / name)
                (folder / name).chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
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
