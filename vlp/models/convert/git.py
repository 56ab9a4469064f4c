"""Microsoft's GIT (Wang et al. 2022), which is our model with an untied head and a few weights at zero."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from vlp.errors import UserError
from vlp.models.config import Architecture
from vlp.models.convert.bert import language_model_spec, transformer_names
from vlp.models.convert.hub import quiet_transformers
from vlp.models.convert.names import WeightNames
from vlp.models.network import Weights
from vlp.models.projector import BOX_ENCODING_WIDTH
from vlp.models.spec import ModelSpec, VisionEncoderSpec

MAX_LENGTH = 40  # This is how many tokens GIT's authors generate at most.

_TIMM_NAMES = {"quick_gelu": "vit_base_patch16_clip_quickgelu_224", "gelu": "vit_base_patch16_clip_224"}
_VIT, _CLIP = "vision_encoder.backbone", "git.image_encoder.vision_model"
_VIT_BLOCK, _CLIP_LAYER = f"{_VIT}.blocks.#", f"{_CLIP}.encoder.layers.#"
NAMES = WeightNames(
    {
        f"{_VIT}.cls_token": f"{_CLIP}.embeddings.class_embedding",
        f"{_VIT}.pos_embed": f"{_CLIP}.embeddings.position_embedding.weight",
        f"{_VIT}.patch_embed.proj": f"{_CLIP}.embeddings.patch_embedding",
        f"{_VIT}.norm_pre": f"{_CLIP}.pre_layrnorm",
        f"{_VIT_BLOCK}.norm1": f"{_CLIP_LAYER}.layer_norm1",
        f"{_VIT_BLOCK}.attn.qkv": tuple(f"{_CLIP_LAYER}.self_attn.{name}_proj" for name in "qkv"),
        f"{_VIT_BLOCK}.attn.proj": f"{_CLIP_LAYER}.self_attn.out_proj",
        f"{_VIT_BLOCK}.norm2": f"{_CLIP_LAYER}.layer_norm2",
        f"{_VIT_BLOCK}.mlp": f"{_CLIP_LAYER}.mlp",
        f"{_VIT}.norm": f"{_CLIP}.post_layernorm",
        "projector.features": "git.visual_projection.visual_projection.0",
        "projector.norm": "git.visual_projection.visual_projection.1",
        **transformer_names("git"),
        "lm_head": "output",
    }
)
_TIME_EMBEDDING = re.compile(r"git\.img_temp[oe]ral_embedding\.(\d+)")  # The published files have the misspelling.
# Loading a published video checkpoint with transformers, and saving it again, leaves its time embedding uninitialised.
_HOW_TO_CONVERT = (
    "convert the original pytorch_model.bin, keeping its weights' names, with `safetensors.torch.save_file("
    "{name: value.clone().contiguous() for name, value in torch.load('pytorch_model.bin', 'cpu', weights_only=True)"
    ".items()}, 'model.safetensors')`, not with transformers"
)
_PLAUSIBLE_WEIGHTS = (1e-20, 1e3)  # Pointers and counts that are read as floats lie outside these magnitudes.


def read_spec(folder: Path) -> ModelSpec:
    git = quiet_transformers().AutoConfig.from_pretrained(folder)
    vision = git.vision_config
    if vision.hidden_act not in _TIMM_NAMES or vision.layer_norm_eps != 1e-5:
        raise UserError(f"{folder} has a vision tower that departs from CLIP's in its activation or its norms")
    architecture = Architecture(
        tower=_TIMM_NAMES[vision.hidden_act],
        tower_options={
            "patch_size": vision.patch_size,
            "embed_dim": vision.hidden_size,
            "depth": vision.num_hidden_layers,
            "num_heads": vision.num_attention_heads,
            "mlp_ratio": (vision.intermediate_size + 0.5) / vision.hidden_size,  # timm multiplies and rounds down.
        },
        image_size=vision.image_size,
        frames=git.num_image_with_embedding or 1,
        clip_pool=1 if git.num_image_with_embedding else 2,
        width=git.hidden_size,
        depth=git.num_hidden_layers,
        heads=git.num_attention_heads,
    )
    language_model = replace(language_model_spec(git, str(folder)), tied_head=False, head_transform=False)
    return ModelSpec(architecture, language_model, _vision_encoder_spec(vision, folder), vision.hidden_size)


def read_weights(folder: Path, spec: ModelSpec) -> Weights:
    published = _published_weights(folder)
    times = {int(found[1]): published.pop(key) for key in list(published) if (found := _TIME_EMBEDDING.fullmatch(key))}
    weights = NAMES.to_ours(published)
    if times:
        weights["projector.times"] = torch.stack([times[frame].flatten() for frame in sorted(times)])
        _check_time_embedding(weights, folder)
    for name in weights.keys() & {f"{_VIT}.cls_token", f"{_VIT}.pos_embed"}:
        weights[name] = weights[name].view(1, -1, spec.feature_width)
    if "lm_head.weight" not in weights and json.loads((folder / "config.json").read_bytes()).get("tie_word_embeddings"):
        weights["lm_head.weight"] = weights["language_model.token_embedding.weight"]
    width = spec.language_model.width
    return weights | {
        "language_model.segment_embedding.weight": torch.zeros(2, width),
        "projector.centre": torch.zeros(spec.feature_width),
        "projector.summary.weight": torch.zeros(width, spec.feature_width),
        "projector.boxes.weight": torch.zeros(width, BOX_ENCODING_WIDTH),
    }


def _published_weights(folder: Path) -> Weights:
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise UserError(f"{folder} has no model.safetensors, and vlp opens no pickles; {_HOW_TO_CONVERT}")
    return {
        re.sub(r"^git\.image_encoder\.(vision_model\.)?", f"{_CLIP}.", key): value.float()  # Versions differ in this.
        for file in files
        for key, value in load_file(file).items()
        if not key.endswith("position_ids")
    }


def _check_time_embedding(weights: Weights, folder: Path) -> None:
    """Refuse a time embedding that is uninitialised memory: absurd numbers, or zeros in a model that was trained."""
    sizes, (least, most) = weights["projector.times"].abs(), _PLAUSIBLE_WEIGHTS
    absurd = ~((sizes == 0) | ((sizes > least) & (sizes < most)))
    was_trained = weights.get("projector.norm.bias", torch.zeros(1)).any()
    if absurd.any() or (was_trained and not sizes.any(dim=1).all()):
        raise UserError(f"{folder} lost its time embedding when transformers saved it again; {_HOW_TO_CONVERT}")


def _vision_encoder_spec(vision: Any, folder: Path) -> VisionEncoderSpec:
    processor, width = _image_processor_settings(folder), vision.hidden_size
    grid_size = vision.image_size // vision.patch_size
    tokens = grid_size**2 + 1
    return VisionEncoderSpec(
        width=width,
        grid_size=grid_size,
        class_tokens=1,
        mean=tuple(processor.get("image_mean", OPENAI_CLIP_MEAN)),
        std=tuple(processor.get("image_std", OPENAI_CLIP_STD)),
        flops=vision.num_hidden_layers * tokens * 4 * width * (2 * width + vision.intermediate_size + tokens),
        resize_to=_shorter_side(processor, vision.image_size, folder),
    )


def _image_processor_settings(folder: Path) -> dict[str, Any]:
    for name in ("preprocessor_config.json", "processor_config.json"):
        if (folder / name).exists():
            settings = json.loads((folder / name).read_bytes())
            return settings.get("image_processor", settings)
    raise UserError(f"{folder} has no preprocessor_config.json; save the processor beside the model")


def _shorter_side(processor: dict[str, Any], image_size: int, folder: Path) -> int | None:
    """Return the shorter side before the centre crop, or None where the whole picture is squeezed into the square."""
    size = processor.get("size", image_size)
    shorter = size if isinstance(size, int) else size.get("shortest_edge")
    if shorter is None and size.get("height") == size.get("width") == image_size:
        return None
    if shorter is None or shorter < image_size:
        raise UserError(f"{folder} resizes images to {size}, but its model takes {image_size} pixels a side")
    return shorter
