"""`vlp.load`: finding a model, and making it ready for use."""

import re
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Literal, get_args

import torch

from vlp.errors import UserError
from vlp.kernels import pack_for_inference, packed, use_fast_kernels
from vlp.models.convert.hub import published_folder
from vlp.pretrained.model import Model
from vlp.pretrained.store import read_model

Precision = Literal["fp32", "bf16", "int8"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def load(
    name: str | PathLike[str],
    device: str | torch.device | None = None,
    precision: Precision = "fp32",
    tiles: int | None = None,
) -> Model:
    """Load a model, a checkpoint, a run's folder, a SmolVLM or a GIT, from a folder or by its hub name.

    It goes to the GPU if there is one, except in int8, which is for x86 processors. With `tiles`, it sees up to so
    many tiles of each image, in place of the number that it was trained with.
    """
    if precision not in get_args(Precision):
        raise UserError(f"precision must be fp32, bf16 or int8, not {precision!r}")
    int8 = precision == "int8"
    device = device or ("cuda" if torch.cuda.is_available() and not int8 else "cpu")
    if int8 and not (packed.AVAILABLE and str(device) == "cpu"):
        raise UserError("int8 needs an x86 processor with AVX2, and no GPU; use bf16 or fp32")
    around_int8 = "bf16" if packed.HAS_BF16 else "fp32"  # Only the large linear layers are quantised.
    model = read_model(locate(name))
    if tiles is not None:
        spec = model.network.spec
        model.network.spec = replace(spec, architecture=replace(spec.architecture, tiles=tiles))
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
        return published_folder(str(name))
    newest_first = sorted(folder.glob("checkpoints/step-*"), reverse=True)
    for candidate in (folder, folder / "model", *newest_first):
        if (candidate / "config.json").is_file():
            return candidate
    raise UserError(f"there is no model in {name}; name a run's model/ folder, a checkpoint, a SmolVLM or a GIT")
