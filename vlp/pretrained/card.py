"""A model card, in the form that the Hugging Face hub shows."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from vlp.system import write_atomically
from vlp.version import __version__


def write_card(run: Path, title: str, data: Mapping[str, str], scores: Mapping[str, Mapping[str, float]]) -> None:
    """`model/README.md`, from the run's `config.yaml`. Cards get published, so it has no folder or address."""
    settings = yaml.safe_load((run / "config.yaml").read_bytes())
    named = {name: value for name, value in settings.pop("data").items() if value is not None and name != "cache"}
    start = {"init": settings["init"] and "/".join(Path(settings["init"]).parts[-2:])}
    settings = {name: value for name, value in settings.items() if name != "output"} | start
    if (bert := settings["model"]["bert"]) and Path(bert).exists():
        settings["model"]["bert"] = Path(bert).name
    splits, metrics = list(scores), dict.fromkeys(name for own in scores.values() for name in own)
    rows = [["", *splits], ["---"] * (1 + len(splits))]
    rows += [
        [_as_text(name), *(f"{scores[split][name]:.4g}" if name in scores[split] else "" for split in splits)]
        for name in metrics
    ]
    sections = [
        "---\nlibrary_name: vlp\ntags: [vision-language]\n---",
        f"# {title}",
        f"Trained with vlp {__version__}. Load it with `vlp.load`, by its folder or its name on the hub. It knows only "
        "what its data and its starting weights hold, their biases included, and their licences apply to it.",
        "## Data",
        _as_yaml({name: _without_folders(value) for name, value in named.items()} | {"content": list(data.values())}),
        "## Scores",
        "\n".join(f"| {' | '.join(row)} |" for row in rows) if scores else "It was not scored.",
        "## Settings",
        _as_yaml(settings),
    ]
    write_atomically(run / "model" / "README.md", "\n\n".join(sections).encode(errors="replace") + b"\n")


def _without_folders(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    names = (part.partition("?")[0].rstrip("/").rpartition("/")[2] for part in value.split("::"))
    return "a command" if "pipe:" in value else "::".join(names)


def _as_text(name: str) -> str:
    """A style or a label may be part of a score's name."""
    return re.sub(r"([\\`*|<>\[\]&])", r"\\\1", " ".join(name.split()))


def _as_yaml(values: Mapping[str, Any]) -> str:
    """Indented, which no text can break out of."""
    return "\n".join(
        f"    {line}" for line in yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True).splitlines()
    )
