"""The card of a model that is shared: what it started from, its licence, and how to use it."""

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import timm
import yaml

from vlp.errors import UserError
from vlp.models.config import Architecture
from vlp.version import __version__

CARD = "README.md"

_FRONT_MATTER = re.compile(r"---\n(.*?\n)---\n", re.DOTALL)
_SETTINGS = re.compile(r"^## Settings\n\n((?:    .*\n?)+)", re.MULTILINE)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PART_OF_A_RUN = re.compile(r".*/model|checkpoints/.*")

_USAGE_HEADING = "## How to use"
_USAGE = {
    "vlp": """```python
import vlp

model = vlp.load({name!r})
print(model.caption(["photo.jpg"])[0].text)
```""",
    "git": """```python
from transformers import pipeline

captioner = pipeline("image-text-to-text", model={name!r})
print(captioner("photo.jpg", text="")[0]["generated_text"])
```""",
    "idefics3": """```python
from transformers import AutoProcessor, pipeline

processor = AutoProcessor.from_pretrained({name!r}, backend="pil")
captioner = pipeline("image-text-to-text", model={name!r}, processor=processor)
chat = [{{"role": "user", "content": [{{"type": "image", "image": "photo.jpg"}}]}}]
print(captioner(text=chat, return_full_text=False)[0]["generated_text"].strip())
```""",
    "onnx": """```sh
pip install onnxruntime tokenizers pillow
python caption.py . photo.jpg    # in a folder that holds the files of {name}
```""",
    "onnx-features": """```python
from onnxruntime import InferenceSession

# In a folder that holds the files of {name}. This model takes stored features, and no pixels.
encoder, decoder = InferenceSession("encoder.onnx"), InferenceSession("decoder.onnx")
visual_tokens, summary = encoder.run(None, {{"features": features, "boxes": boxes}})
```""",
}


@dataclass
class Card:
    """A `README.md` as the hub reads it: YAML metadata, and then Markdown."""

    metadata: dict[str, Any] = field(default_factory=dict)
    text: str = ""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Return the card in a folder, or an empty one if there is none, as in a checkpoint."""
        path = folder / CARD
        content = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
        if not (found := _FRONT_MATTER.match(content)):
            return cls({}, content.strip())
        return cls(_mapping(found[1], path), content[found.end() :].strip())

    def as_bytes(self) -> bytes:
        metadata = yaml.safe_dump(self.metadata, sort_keys=False, allow_unicode=True)
        return f"---\n{metadata}---\n\n{self.text}\n".encode(errors="replace")

    @property
    def base_models(self) -> list[str]:
        named = self.metadata.get("base_model") or []
        return [named] if isinstance(named, str) else list(named)

    def add_usage(self, kind: str, name: str) -> None:
        """Put a usage example before the first section, unless the card's author has written one."""
        if _USAGE_HEADING not in self.text:
            introduction, heading, sections = self.text.partition("\n## ")
            self.text = f"{introduction.strip()}\n\n{_usage(kind, name)}\n{heading}{sections}".strip()

    def rename(self, kind: str, old_name: str, new_name: str) -> None:
        """Let the usage example load the model by another name."""
        self.text = self.text.replace(_usage(kind, old_name), _usage(kind, new_name))


def export_card(source: Card, base_models: list[str], library: str, kind: str, name: str) -> Card:
    """Return the card of an export. A model that vlp trained passes on its data, scores and settings."""
    metadata = {"library_name": library, "pipeline_tag": "image-text-to-text" if library != "onnx" else "image-to-text"}
    inherited = {key: source.metadata[key] for key in ("license", "language", "datasets") if key in source.metadata}
    card = Card(metadata | inherited | {"tags": ["vision-language", "vlp"]})
    if base_models:
        card.metadata["base_model"] = base_models
    card.text = (
        f"# {name}\n\nExported by vlp {__version__}. It knows only what its data and its starting weights hold, their "
        "biases included, and their licences apply to it.\n"
    )
    card.add_usage(kind, name)
    if source.metadata.get("library_name") == "vlp":
        sections = source.text.split("\n## ")[1:]
        kept = [f"## {section.strip()}" for section in sections if not f"## {section}".startswith(_USAGE_HEADING)]
        card.text = "\n\n".join([card.text, *kept])
    return card


def find_base_models(folder: Path, architecture: Architecture) -> list[str]:
    """Return the hub names of the published models that one of our models started from, as far as they are recorded."""
    card = Card.read(folder)
    if card.base_models:
        return card.base_models
    settings = _run_settings(folder, card)
    init = str(settings.get("init") or "")
    if is_hub_name(init) and not _PART_OF_A_RUN.fullmatch(init):
        return [init]
    names = [architecture.bert or architecture.lm]
    # A converted model has options for its vision encoder, whose name then says nothing about its weights.
    if not architecture.tower_options and settings.get("model", {}).get("tower_pretrained") is not False:
        names.append(_vision_encoder_on_the_hub(architecture.tower))
    return [name for name in names if name and is_hub_name(name)]


def is_hub_name(name: str) -> bool:
    """Say whether this has the form OWNER/NAME, and is not a path here."""
    return bool(_HUB_NAME.fullmatch(name)) and not Path(name).parent.exists()


def _usage(kind: str, name: str) -> str:
    return f"{_USAGE_HEADING}\n\n{_USAGE[kind].format(name=name)}"


def _run_settings(folder: Path, card: Card) -> dict[str, Any]:
    """Return the settings of the run that made a model, from the run's folder or else from the model's card."""
    run = folder.resolve().parents[1] if folder.resolve().parent.name == "checkpoints" else folder.resolve().parent
    if (run / "run.json").is_file() and (path := run / "config.yaml").is_file():
        return _mapping(path.read_text(encoding="utf-8"), path)
    found = _SETTINGS.search(card.text)
    return _mapping(textwrap.dedent(found[1]), folder / CARD) if found else {}


def _vision_encoder_on_the_hub(tower: str) -> str | None:
    if "/" in tower or Path(tower).is_dir():
        return tower.removeprefix("hf-hub:")
    published = timm.get_pretrained_cfg(tower)
    return published.hf_hub_id if published else None


def _mapping(text: str, path: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(text) or {})
    except (yaml.YAMLError, TypeError, ValueError):
        raise UserError(f"the YAML in {path} is not a mapping of names to values; mend it") from None
