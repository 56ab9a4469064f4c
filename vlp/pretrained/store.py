"""A model's folder: `model.safetensors`, `config.json` and `tokenizer.json`. A checkpoint is one too."""

import json
import re
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from vlp.tasks.locations.tokens import LocationTokens
from vlp.data.text.tokenizer import SpecialTokens, Tokenizer
from vlp.errors import UserError
from vlp.kernels import packed
from vlp.models.build import stored_network
from vlp.models.config import ModelSpec, ModelConfig, StackShape, TowerShape
from vlp.models.convert.git import git_blueprint, git_tokenizer, git_weights
from vlp.pretrained.model import Model
from vlp.generation import Decoding

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"
_LEARNED = ("answers", "styles", "novel_words", "topics")
_LENGTHS = ("max_answer_length", "max_phrase_length")
_GIT_MAX_LENGTH = 40
Precision = Literal["fp32", "bf16", "int8"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def load(name: str | PathLike[str], device: str | torch.device | None = None, precision: Precision = "fp32") -> Model:
    """Load a model, a checkpoint, a run's folder or a `GitForCausalLM`, from a folder or by its hub name.

    It goes to the GPU if there is one, but for int8, which is for x86 processors.
    """
    if precision not in get_args(Precision):
        raise UserError(f"precision must be fp32, bf16 or int8, not {precision!r}")
    int8 = precision == "int8"
    device = device or ("cuda" if torch.cuda.is_available() and not int8 else "cpu")
    if int8 and not (packed.AVAILABLE and str(device) == "cpu"):
        raise UserError("int8 needs an x86 processor with AVX2, and no GPU; use bf16 or fp32")
    model = read_model(locate(name))
    try:
        model.network.to(device, DTYPES[("bf16" if packed.HAS_BF16 else "fp32") if int8 else precision]).eval()
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"cannot use the device {device}: {str(error).splitlines()[0]}") from None
    packed.pack_for_inference(model.network, int8)
    return model


def locate(name: str | PathLike[str]) -> Path:
    folder = Path(name).expanduser()
    if not folder.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(name)) and not folder.parent.exists():
        return _download(str(name))
    newest_first = sorted(folder.glob("checkpoints/step-*"), reverse=True)
    for candidate in (folder, folder / "model", *newest_first):
        if (candidate / "config.json").is_file():
            return candidate
    raise UserError(f"there is no model in {name}; name a run's model/ folder, a checkpoint or a GIT checkpoint")


def read_model(folder: Path) -> Model:
    """In fp32 on the CPU."""
    spec, preset = read_blueprint(folder)
    record = _record(folder)
    try:
        if record.get("model_type") == "git":
            weights, tokenizer = git_weights(folder, spec), git_tokenizer(folder)
            decoding = Decoding(max_length=min(_GIT_MAX_LENGTH, spec.stack.positions - 1))
        else:
            weights = load_file(folder / WEIGHTS)
            tokenizer = _read_tokenizer(folder / "tokenizer.json", SpecialTokens(**record["specials"]))
            decoding = Decoding(**record["decoding"])
    except SafetensorError as error:
        raise UserError(f"the weights in {folder} are damaged ({error}); copy them again") from None
    learned = {name: record.get(name, []) for name in _LEARNED}
    learned |= {name: record[name] for name in _LENGTHS if name in record}
    return Model(stored_network(spec, weights, str(folder)), tokenizer, decoding, preset, **learned)


def read_blueprint(folder: Path) -> tuple[ModelSpec, str]:
    """What a model is, and the preset that suits its size, without its weights."""
    record = _record(folder)
    if record.get("model_type") == "git":
        spec = git_blueprint(folder)
        return (
            spec,
            "large" if spec.visual_width >= 1024 else "base" if spec.visual_width >= 512 else "tiny",
        )
    parts = record["blueprint"]
    tower = parts["tower"]
    tower = tower and TowerShape(**tower | {name: tuple(tower[name]) for name in ("mean", "std")})
    nested = {"config": ModelConfig(**parts["config"]), "stack": StackShape(**parts["stack"]), "tower": tower}
    return ModelSpec(**parts | nested | {"marks": (marks := parts.get("marks")) and LocationTokens(**marks)}), record["preset"]


def model_files(model: Model) -> dict[str, bytes]:
    """All of a model's folder but its weights, which in training only the engine has in full."""
    record = {
        "model_type": "vlp",
        "format_version": FORMAT_VERSION,
        "preset": model.preset,
        "blueprint": asdict(model.network.spec),
        "specials": asdict(model.tokenizer.specials),
        "decoding": asdict(model.decoding),
        **{name: getattr(model, name) for name in _LEARNED + _LENGTHS},
    }
    return {"tokenizer.json": model.tokenizer.serialized.encode(), "config.json": json.dumps(record, indent=1).encode()}


def _record(folder: Path) -> dict[str, Any]:
    try:
        record = dict(json.loads((folder / "config.json").read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{folder / 'config.json'} is damaged; copy it again") from None
    if record.get("model_type") not in ("vlp", "git"):
        raise UserError(f"{folder} holds a {record.get('model_type')} model, not one of vlp's or a GitForCausalLM")
    if record.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer vlp (format {record['format_version']}); upgrade vlp")
    return record


def _read_tokenizer(path: Path, specials: SpecialTokens) -> Tokenizer:
    content = path.read_bytes()
    try:
        return Tokenizer(content.decode(), specials)
    except Exception:  # all that the tokenizers library raises
        raise UserError(f"{path} is damaged; copy it again") from None


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    except Exception as error:  # the hub's client has no common base class
        reason = type(error).__name__
        raise UserError(f"{name} is not a folder, and the Hugging Face hub gave no such model ({reason})") from None
