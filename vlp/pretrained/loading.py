"""`vlp.load`: finding a model, and making it ready for use."""

import re
from os import PathLike
from pathlib import Path
from typing import Literal, get_args

import torch

from vlp.errors import UserError
from vlp.kernels import pack_for_inference, packed, use_fast_kernels
from vlp.pretrained.model import Model
from vlp.pretrained.store import read_model

Precision = Literal["fp32", "bf16", "int8"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def load(name: str | PathLike[str], device: str | torch.device | None = None, precision: Precision = "fp32") -> Model:
    """Load a model, a checkpoint, a run's folder or a `GitForCausalLM`, from a folder or by its hub name.

    It goes to the GPU if there is one, except in int8, which is for x86 processors.
    """
    if precision not in get_args(Precision):
        raise UserError(f"precision must be fp32, bf16 or int8, not {precision!r}")
    int8 = precision == "int8"
    device = device or ("cuda" if torch.cuda.is_available() and not int8 else "cpu")
    if int8 and not (packed.AVAILABLE and str(device) == "cpu"):
        raise UserError("int8 needs an x86 processor with AVX2, and no GPU; use bf16 or fp32")
    around_int8 = "bf16" if packed.HAS_BF16 else "fp32"  # Only the large linear layers are quantised.
    model = read_model(locate(name))
    try:
        model.network.to(device, DTYPES[around_int8 if int8 else precision]).eval()
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"cannot use the device {device}: {str(error).splitlines()[0]}") from None
    use_fast_kernels(model.network)
    pack_for_inference(model.network, int8)
    return model


def locate(name: str | PathLike[str]) -> Path:
    """Return the folder that holds a model's files. A run gives its `model/`, or else its newest checkpoint."""
    folder = Path(name).expanduser()
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(name)) and not folder.parent.exists()
    if is_hub_name:
        return _download(str(name))
    newest_first = sorted(folder.glob("checkpoints/step-*"), reverse=True)
    for candidate in (folder, folder / "model", *newest_first):
        if (candidate / "config.json").is_file():
            return candidate
    raise UserError(f"there is no model in {name}; name a run's model/ folder, a checkpoint or a GIT checkpoint")


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    except Exception as error:  # The hub's client has no common base class for its errors.
        reason = type(error).__name__
        raise UserError(f"{name} is not a folder, and the Hugging Face hub gave no such model ({reason})") from None
