"""Microsoft's GIT (Wang et al. 2022) is our model with a few parts at zero, so its checkpoints load."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from vlp.data.text.tokenizer import SpecialTokens, Tokenizer
from vlp.errors import UserError
from vlp.models.convert.bert import STACK_NAMES, Weights, load_tokenizer, renamed, stack_shape
from vlp.models.config import ModelSpec, ModelConfig, TowerShape
from vlp.models.projector import BOX_WAVES

# What a file may leave out. Asking `transformers` would take longer than all the rest of captioning an image.
_SIZES: dict[str, Any] = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
_VISION_DEFAULTS = _SIZES | {"num_hidden_layers": 12, "image_size": 224, "patch_size": 16}
_VISION_DEFAULTS |= {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_DEFAULTS = _SIZES | {"num_hidden_layers": 6, "vocab_size": 30522, "max_position_embeddings": 1024}
_DEFAULTS |= {"hidden_act": "gelu", "layer_norm_eps": 1e-12, "hidden_dropout_prob": 0.1}
_DEFAULTS |= {"vision_config": None, "num_image_with_embedding": None}
_TOWERS = {"quick_gelu": "vit_base_patch16_clip_quickgelu_224", "gelu": "vit_base_patch16_clip_224"}
_BLOCK = {
    "layer_norm1": "norm1",
    "self_attn.qkv": "attn.qkv",
    "self_attn.out_proj": "attn.proj",
    "layer_norm2": "norm2",
    "mlp": "mlp",
}
_VISION = {
    r"embeddings\.class_embedding": "cls_token",
    r"embeddings\.position_embedding\.weight": "pos_embed",
    r"embeddings\.patch_embedding": "patch_embed.proj",
    "pre_layrnorm": "norm_pre",
    "post_layernorm": "norm",
} | {rf"encoder\.layers\.(\d+)\.{theirs}": rf"blocks.\1.{ours}" for theirs, ours in _BLOCK.items()}
_NAMES = {
    **STACK_NAMES,
    **{rf"image_encoder\.(?:vision_model\.)?{theirs}": f"tower.backbone.{ours}" for theirs, ours in _VISION.items()},
    r"visual_projection\.visual_projection\.0": "projector.features",
    r"visual_projection\.visual_projection\.1": "projector.norm",
    r"output\.": "head.",
}
_TIME = re.compile(r"img_temp[oe]ral_embedding\.(\d+)")  # the published files have the misspelling
# Loading a published video checkpoint with transformers, and saving it again, leaves its time embedding uninitialised.
_HOW_TO_CONVERT = (
    "convert the original pytorch_model.bin, keeping its weights' names, with `safetensors.torch.save_file("
    "{name: value.clone().contiguous() for name, value in torch.load('pytorch_model.bin', 'cpu', weights_only=True)"
    ".items()}, 'model.safetensors')`, not with transformers"
)
_PLAUSIBLE_WEIGHTS = (1e-20, 1e3)  # Pointers and counts that are read as floats lie outside these magnitudes.


def git_blueprint(folder: Path) -> ModelSpec:
    git = SimpleNamespace(**_DEFAULTS | json.loads((folder / "config.json").read_bytes()))
    vision, pixels = SimpleNamespace(**_VISION_DEFAULTS | (git.vision_config or {})), _image_settings(folder)
    if vision.hidden_act not in _TOWERS or vision.layer_norm_eps != 1e-5:
        raise UserError(f"{folder} has a vision tower that departs from CLIP's in its activation or its norms")
    width, side = vision.hidden_size, vision.image_size // vision.patch_size
    config = ModelConfig(
        tower=_TOWERS[vision.hidden_act],
        tower_options={
            "patch_size": vision.patch_size,
            "embed_dim": width,
            "depth": vision.num_hidden_layers,
            "num_heads": vision.num_attention_heads,
            "mlp_ratio": (vision.intermediate_size + 0.5) / width,  # timm multiplies and rounds down
        },
        image_size=vision.image_size,
        frames=git.num_image_with_embedding or 1,
        clip_pool=1 if git.num_image_with_embedding else 2,
        width=git.hidden_size,
        depth=git.num_hidden_layers,
        heads=git.num_attention_heads,
        dropout=git.hidden_dropout_prob,
    )
    parts = side * side + 1
    flops = vision.num_hidden_layers * parts * 4 * width * (2 * width + vision.intermediate_size + parts)
    mean, std = tuple(pixels.get("image_mean", OPENAI_CLIP_MEAN)), tuple(pixels.get("image_std", OPENAI_CLIP_STD))
    spec = ModelSpec(
        config, stack_shape(vars(git), str(folder)), TowerShape(width, side, 1, mean, std, flops), width
    )
    return replace(spec, git=True, resize_to=_shorter_side(pixels, vision.image_size, folder))


def git_weights(folder: Path, spec: ModelSpec) -> Weights:
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise UserError(f"{folder} has no model.safetensors, and vlp opens no pickles; {_HOW_TO_CONVERT}")
    theirs = {key.removeprefix("git."): value.float() for file in files for key, value in load_file(file).items()}
    times = {int(found[1]): theirs.pop(key) for key in list(theirs) if (found := _TIME.fullmatch(key))}
    ours = renamed({key: value for key, value in theirs.items() if not key.endswith("position_ids")}, _NAMES)
    if times:
        ours["projector.times"] = torch.stack([times[frame].flatten() for frame in sorted(times)])
        _check_time_embedding(ours, folder)
    for key in ours.keys() & {"tower.backbone.cls_token", "tower.backbone.pos_embed"}:
        ours[key] = ours[key].view(1, -1, spec.visual_width)
    if "head.weight" not in ours and json.loads((folder / "config.json").read_bytes()).get("tie_word_embeddings"):
        ours["head.weight"] = ours["stack.words.weight"].clone()
    ours["stack.segments.weight"] = torch.zeros(2, spec.stack.width)
    ours["projector.centre"] = torch.zeros(spec.visual_width)
    ours["projector.summary"] = torch.zeros(spec.stack.width, spec.visual_width)
    ours["projector.boxes.weight"] = torch.zeros(spec.stack.width, BOX_WAVES)
    return ours


def _check_time_embedding(weights: Weights, folder: Path) -> None:
    """Refuse a time embedding that is uninitialised memory: absurd numbers, or zeros in a model that was trained."""
    sizes, (least, most) = weights["projector.times"].abs(), _PLAUSIBLE_WEIGHTS
    absurd = ~((sizes == 0) | ((sizes > least) & (sizes < most)))
    was_trained = weights.get("projector.norm.bias", torch.zeros(1)).any()
    if absurd.any() or (was_trained and not sizes.any(dim=1).all()):
        raise UserError(f"{folder} lost its time embedding when transformers saved it again; {_HOW_TO_CONVERT}")


def git_tokenizer(folder: Path) -> Tokenizer:
    with suppress(OSError, ValueError, KeyError, TypeError):  # `transformers` then converts it, or says what is wrong
        serialized = (folder / "tokenizer.json").read_text(encoding="utf-8")
        words = json.loads(serialized)["model"]["vocab"]
        if len(words) > len(names := ("[CLS]", "[SEP]", "[MASK]", "[UNK]")) + 1:
            return Tokenizer(serialized, SpecialTokens(*(words[name] for name in names)))
    return load_tokenizer(str(folder))


def _image_settings(folder: Path) -> dict[str, Any]:
    for name in ("preprocessor_config.json", "processor_config.json"):
        if (folder / name).exists():
            settings = json.loads((folder / name).read_bytes())
            return settings.get("image_processor", settings)
    raise UserError(f"{folder} has no preprocessor_config.json; save the processor beside the model")


def _shorter_side(pixels: dict[str, Any], image_size: int, folder: Path) -> int | None:
    """None where the checkpoint squeezes the whole picture into its square, as our own models do."""
    size = pixels.get("size", image_size)
    shorter = size if isinstance(size, int) else size.get("shortest_edge")
    if shorter is None and size.get("height") == size.get("width") == image_size:
        return None
    if shorter is None or shorter < image_size:
        raise UserError(f"{folder} resizes images to {size}, but its model takes {image_size} pixels a side")
    return shorter
