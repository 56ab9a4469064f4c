"""timm's models, made to look alike."""

import math
from typing import Any, cast

import timm
import torch
from timm.layers import QuickGELU, resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from vlp.errors import UserError
from vlp.models.config import ModelConfig, TowerShape
from vlp.models.linear import adopt_linears, linear


def create(config: ModelConfig, pretrained: bool) -> nn.Module:
    name, options = config.tower, dict(config.tower_options)
    if not timm.is_model(name):
        raise UserError(f"--model.tower: timm has no model {name!r}; see `timm.list_models()`")
    if name.endswith(".openai"):  # the default file of these repositories is a pickle
        options["pretrained_cfg_overlay"] = {"hf_hub_filename": "open_clip_model.safetensors"}
    try:
        defaults = timm.get_pretrained_cfg(name)
        if defaults and defaults.fixed_input_size:
            options["img_size"] = config.image_size
        backbone = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    except (RuntimeError, TypeError, OSError) as error:
        remedy = "; --model.tower_pretrained false trains it from scratch" if pretrained else ""
        raise UserError(f"--model.tower: cannot load {name}: {error}{remedy}") from None
    adopt_linears(backbone)
    for module in backbone.modules():
        if type(module) is timm.layers.Mlp and isinstance(module.act, QuickGELU):
            module.__class__ = _QuickGeluMlp
    return backbone


def tokens(backbone: Any, images: Tensor) -> Tensor:
    """[batch, class tokens and then the grid by rows, width]"""
    features = backbone.forward_features(images)
    if features.ndim == 3:
        return features
    channels_last = getattr(backbone, "output_fmt", None) == "NHWC"
    return (features if channels_last else features.permute(0, 2, 3, 1)).flatten(1, 2)


def measure(backbone: Any, config: ModelConfig) -> TowerShape:
    """Find a backbone's sizes by showing it one image."""
    size = config.image_size
    if isinstance(backbone, VisionTransformer) and size % (patch := backbone.patch_embed.patch_size[0]):
        raise UserError(f"--model.image_size must be a multiple of {patch}, the size of {config.tower}'s patches")
    # The counter knows only the plain kernels.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), sdpa_kernel(SDPBackend.MATH), torch.no_grad():
        counter = FlopCounterMode(display=False)
        with counter:
            _, count, width = tokens(backbone.eval(), torch.zeros(1, 3, size, size)).shape
    extra = getattr(backbone, "num_prefix_tokens", 0)
    mean, std = (tuple(backbone.pretrained_cfg[name]) for name in ("mean", "std"))
    return TowerShape(width, math.isqrt(count - extra), extra, mean, std, counter.get_total_flops())


def resized(source: Any, old: ModelConfig, new: ModelConfig) -> nn.Module:
    """The same backbone for `new`'s image size."""
    if new.image_size == old.image_size:
        return source
    target: Any = create(new, pretrained=False)
    weights = source.state_dict()
    if (table := weights.get("pos_embed")) is not None and table.shape != target.pos_embed.shape:
        extra = 0 if getattr(target, "no_embed_class", False) else target.num_prefix_tokens
        weights["pos_embed"] = resample_abs_pos_embed(table, target.patch_embed.grid_size, num_prefix_tokens=extra)
    try:
        target.load_state_dict(weights)
    except RuntimeError:
        raise UserError("--model.image_size: this tower's weights fit only the size that it was trained at") from None
    return target


class _QuickGeluMlp(timm.layers.Mlp):
    """CLIP's x·σ(1.702x) is SiLU between two scalings. Scaling the narrow side leaves one pass over the wide one."""

    def forward(self, x: Tensor) -> Tensor:
        wide = linear(x * 1.702, self.fc1.weight, self.fc1.bias * 1.702, activation="silu")
        return self.drop2(torch.add(self.fc2.bias, linear(self.drop1(wide), self.fc2.weight), alpha=1 / 1.702))


class _TinyTower(nn.Module):
    """Two wide convolutions and a maximum. From scratch they learn simple scenes in a minute."""

    def __init__(self) -> None:
        super().__init__()
        self.pretrained_cfg = {"mean": (0.1, 0.1, 0.1), "std": (0.3, 0.3, 0.3)}
        edges, figures = nn.Conv2d(3, 32, 8, stride=4, padding=2), nn.Conv2d(32, 96, 5, padding=2)
        for convolution in (edges, figures):
            nn.init.kaiming_normal_(convolution.weight)
            nn.init.zeros_(cast(Tensor, convolution.bias))
        self.layers = nn.Sequential(edges, nn.ReLU(), figures, nn.MaxPool2d(4), nn.ReLU())

    def forward_features(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Its activations are too small to be worth recomputing."""


@timm.models.register_model
def vlp_tiny(pretrained: bool = False, **options: Any) -> nn.Module:
    return _TinyTower()
