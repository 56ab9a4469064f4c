"""The vision encoders of transformers (SigLIP, SigLIP 2, CLIP and DINOv2) as timm's `VisionTransformer`."""

import json
import math
from typing import Any, NamedTuple

import torch
from torch.nn.functional import interpolate

from vlp.errors import UserError
from vlp.models.convert.hub import image_processor_settings, load_config, load_published_weights, published_folder
from vlp.models.convert.names import Stacked, WeightNames
from vlp.models.spec import Weights

TIMM_HUB = "hf-hub:"
_NOT_OF_THE_TOWER = ("text_", "logit_", "visual_projection.", "classifier.")
_TOWER_TYPES = ("siglip", "siglip_vision_model", "clip", "clip_vision_model", "dinov2")
_CLIP_MODELS = {"quick_gelu": "vit_base_patch16_clip_quickgelu_224", "gelu": "vit_base_patch16_clip_224"}


class TimmModel(NamedTuple):
    """What `timm.create_model` is given."""

    name: str
    options: dict[str, Any]
    normalisation: dict[str, Any] | None = None  # A model of transformers has its own `mean` and `std`.


def published_tower(name: str) -> TimmModel:
    """Return the timm model for an `hf-hub:` name, or for a transformers name or folder."""
    if name.startswith(TIMM_HUB):
        folder = published_folder(name.removeprefix(TIMM_HUB), ["config.json"])
        record = json.loads((folder / "config.json").read_bytes()) if (folder / "config.json").exists() else {}
        if "architecture" not in record:
            raise UserError(f"--model.tower: {name} is not a timm model; name one of transformers without {TIMM_HUB}")
        return TimmModel(record["architecture"], record.get("model_args", {}))
    model = timm_model(_vision_config(name), name)
    processor = image_processor_settings(published_folder(name, ["*config.json"]))
    normalisation = {"mean": processor["image_mean"], "std": processor["image_std"]}
    return model._replace(normalisation=normalisation)


def tower_weights(name: str, image_size: int) -> Weights:
    """Return the weights of a transformers vision encoder, without any text encoder beside it."""
    published = load_published_weights(name, lambda key: not key.startswith(_NOT_OF_THE_TOWER))
    published = {key.removeprefix("vision_model.").removeprefix("dinov2."): value for key, value in published.items()}
    return _backbone_weights(_vision_config(name), published, image_size)


def _vision_config(name: str) -> Any:
    config = load_config(name)
    if config.model_type not in _TOWER_TYPES:
        raise UserError(
            f"--model.tower: {name} is a {config.model_type} model; name a SigLIP, CLIP, DINOv2 or timm model"
        )
    return getattr(config, "vision_config", config)


def timm_model(config: Any, name: str) -> TimmModel:
    """Return the timm model that computes what a transformers vision config describes."""
    mlp_width = getattr(config, "intermediate_size", None) or int(config.hidden_size * config.mlp_ratio)
    options = {
        "patch_size": config.patch_size,
        "embed_dim": config.hidden_size,
        "depth": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        "mlp_ratio": (mlp_width + 0.5) / config.hidden_size,  # timm multiplies and rounds down.
    }
    family, activation, eps = _family(config), config.hidden_act, config.layer_norm_eps
    if family == "clip" and activation in _CLIP_MODELS and eps == 1e-5:
        return TimmModel(_CLIP_MODELS[activation], options)
    if family == "siglip" and activation == "gelu_pytorch_tanh" and eps == 1e-6:
        return TimmModel("vit_base_patch16_siglip_224", options | {"act_layer": "gelu_tanh"})
    if family == "dinov2" and activation == "gelu" and eps == 1e-6 and not config.use_swiglu_ffn:
        return TimmModel("vit_small_patch14_dinov2", options)
    raise UserError(f"{name} has a vision encoder that departs from {family}'s in its activation or its norms")


def clip_names(ours: str, theirs: str) -> dict[str, str | Stacked]:
    """Return the names of CLIP's vision encoder, or of SigLIP's, under these two prefixes."""
    block, layer = f"{ours}blocks.#", f"{theirs}encoder.layers.#"
    return {
        f"{ours}cls_token": f"{theirs}embeddings.class_embedding",
        f"{ours}pos_embed": f"{theirs}embeddings.position_embedding.weight",
        f"{ours}patch_embed.proj": f"{theirs}embeddings.patch_embedding",
        f"{ours}norm_pre": f"{theirs}pre_layrnorm",
        f"{block}.norm1": f"{layer}.layer_norm1",
        f"{block}.attn.qkv": Stacked(tuple(f"{layer}.self_attn.{name}_proj" for name in "qkv")),
        f"{block}.attn.proj": f"{layer}.self_attn.out_proj",
        f"{block}.norm2": f"{layer}.layer_norm2",
        f"{block}.mlp": f"{layer}.mlp",
        f"{ours}norm": f"{theirs}post_layernorm",
        f"{ours}attn_pool.latent": f"{theirs}head.probe",
        f"{ours}attn_pool.proj": f"{theirs}head.attention.out_proj",
        f"{ours}attn_pool.norm": f"{theirs}head.layernorm",
        f"{ours}attn_pool.mlp": f"{theirs}head.mlp",
    }


_DINOV2_NAMES = WeightNames(
    {
        "cls_token": "embeddings.cls_token",
        "pos_embed": "embeddings.position_embeddings",
        "patch_embed.proj": "embeddings.patch_embeddings.projection",
        "blocks.#.attn.qkv": Stacked(
            tuple(f"encoder.layer.#.attention.attention.{n}" for n in ("query", "key", "value"))
        ),
        "blocks.#.attn.proj": "encoder.layer.#.attention.output.dense",
        "blocks.#.ls1.gamma": "encoder.layer.#.layer_scale1.lambda1",
        "blocks.#.ls2.gamma": "encoder.layer.#.layer_scale2.lambda1",
        "blocks.#": "encoder.layer.#",
        "norm": "layernorm",
    }
)


def with_timm_shapes(weights: Weights, prefix: str = "") -> Weights:
    """Give the class token and the position embedding the batch dimension that timm's have."""
    names = weights.keys() & {f"{prefix}cls_token", f"{prefix}pos_embed"}
    return weights | {name: weights[name].view(1, -1, weights[name].shape[-1]) for name in names}


def _backbone_weights(config: Any, published: Weights, image_size: int) -> Weights:
    """Return a published vision encoder's weights for `timm_model`, at this image size."""
    if _family(config) == "dinov2":
        weights = _DINOV2_NAMES.to_ours({key: value for key, value in published.items() if "mask_token" not in key})
    else:
        weights = WeightNames(clip_names("", "")).to_ours(published)
    for kind in ("weight", "bias"):  # SigLIP's pooling head has one layer where timm's has two.
        if (joined := weights.pop(f"head.attention.in_proj_{kind}", None)) is not None:
            width = config.hidden_size
            weights[f"attn_pool.q.{kind}"], weights[f"attn_pool.kv.{kind}"] = joined.split([width, 2 * width])
    weights = with_timm_shapes(weights)
    weights["pos_embed"] = _resized_positions(weights["pos_embed"], image_size // config.patch_size)
    return weights


def _family(config: Any) -> str:
    if config.model_type == "dinov2":
        return "dinov2"
    return "clip" if config.model_type.startswith(("clip", "git")) else "siglip"


def _resized_positions(table: torch.Tensor, grid_size: int) -> torch.Tensor:
    """Interpolate a position embedding as transformers does."""
    old_size = math.isqrt(table.shape[1])
    if old_size == grid_size:
        return table
    class_tokens, grid = table.split([table.shape[1] - old_size**2, old_size**2], dim=1)
    grid = interpolate(grid.unflatten(1, (old_size, old_size)).permute(0, 3, 1, 2), grid_size, mode="bicubic")
    return torch.cat([class_tokens, grid.flatten(2).transpose(1, 2)], dim=1)


def transformer_flops(config: Any, tokens: int) -> int:
    """Count a vision transformer's forward pass on one image, without running it."""
    width = config.hidden_size
    return config.num_hidden_layers * tokens * 4 * width * (2 * width + config.intermediate_size + tokens)
