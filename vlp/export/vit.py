"""What an export needs to know of a vision encoder, most of it read from a timm vision transformer."""

from typing import Any

from PIL import Image
from timm.models.vision_transformer import VisionTransformer

from vlp.models.network import Network

BACKBONE = "vision_encoder.backbone."

_ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_pytorch_tanh", "QuickGELU": "quick_gelu"}


def plain_vit(network: Network) -> Any:
    """Return the backbone if it is timm's plain ViT with an activation that transformers has, and otherwise None."""
    backbone = network.vision_encoder.backbone if network.vision_encoder else None
    return backbone if type(backbone) is VisionTransformer and _activation(backbone) else None


def vision_config(vit: Any) -> dict[str, Any]:
    """Return the settings that CLIP's and SigLIP's configs share."""
    block = vit.blocks[0]
    return {
        "hidden_size": vit.embed_dim,
        "intermediate_size": block.mlp.fc1.out_features,
        "num_hidden_layers": len(vit.blocks),
        "num_attention_heads": block.attn.num_heads,
        "image_size": vit.patch_embed.img_size[0],
        "patch_size": vit.patch_embed.patch_size[0],
        "hidden_act": _activation(vit),
        "layer_norm_eps": block.norm1.eps,
    }


def resampling(network: Network) -> int:
    """Return Pillow's number for the filter with which the model's pictures are resized."""
    spec = network.spec.vision_encoder
    return int(Image.Resampling.LANCZOS if spec and spec.lanczos else Image.Resampling.BICUBIC)


def vision_encoder_name(network: Network) -> str:
    """Return what the model sees with, for a message."""
    return f"the vision encoder {network.spec.architecture.tower}" if network.vision_encoder else "stored features"


def _activation(vit: Any) -> str | None:
    return _ACTIVATIONS.get(type(vit.blocks[0].mlp.act).__name__)
