"""From pixels to a grid of features, with any timm ViT or CNN."""

import math
from functools import cache
from typing import Any

import timm
import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from vlp.data.media.tensors import Pixels, VisualFeatures, even_times, whole_boxes
from vlp.models import backbones
from vlp.models.attention import fused_is_faster
from vlp.models.config import ModelConfig, TowerShape


class VisionEncoder(nn.Module):
    """Gives the backbone's class tokens, then its grid, averaged in cells of `pool` × `pool` patches.

    Where whole cells are dropped, as FLIP drops patches (Li et al. 2023), a ViT never sees them. Other backbones, and
    grids that do not divide into cells, are run whole, and only the stack is spared.
    """

    def __init__(self, backbone: nn.Module, shape: TowerShape, config: ModelConfig) -> None:
        super().__init__()
        self.backbone: Any = backbone.requires_grad_(not config.freeze_tower)
        self.shape, self.config, self.frozen = shape, config, config.freeze_tower
        self._attentions: list[Any] = [module for module in backbone.modules() if getattr(module, "fused_attn", False)]

    def pool(self, frames: int) -> int:
        return min(self.shape.side, self.config.pool * (self.config.clip_pool if frames > 1 else 1))

    def cells(self, frames: int) -> int:
        """In each frame."""
        return math.ceil(self.shape.side / self.pool(frames)) ** 2

    def skips_patches(self, frames: int) -> bool:
        return type(self.backbone) is VisionTransformer and self.shape.side % self.pool(frames) == 0

    def train(self, mode: bool = True) -> "Tower":
        super().train(mode and not self.frozen)
        # With batch statistics, a sample's loss would depend on its micro-batch, and so on the number of ranks.
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def forward(self, pixels: Pixels) -> VisualFeatures:
        batch, frames = pixels.values.shape[:2]
        images = self._normalised(pixels.values.flatten(0, 1))
        cells = None if pixels.cells is None else pixels.cells.repeat_interleave(frames, dim=0)
        pool = self.pool(frames)
        for attention in self._attentions:
            attention.fused_attn = fused_is_faster(images)
        if cells is not None and self.skips_patches(frames):
            features = self._kept(images, cells, pool)
        else:
            features = self._picked(self._whole(images, pool), cells)
        boxes = self._picked(_boxes(self.shape, pool, images.device).expand(len(images), -1, -1), cells)
        times = None if frames == 1 else _times(frames, features.shape[1], images.device).expand(batch, -1)
        return VisualFeatures(features.reshape(batch, -1, features.shape[-1]), boxes.reshape(batch, -1, 4), times)

    @property
    def has_close_ups(self) -> bool:
        vit = self.backbone
        return type(vit) is VisionTransformer and vit.has_class_token and type(vit.blocks[-1]) is Block

    def close_ups(self, stills: Tensor) -> tuple[VisualFeatures, VisualFeatures, Tensor]:
        """The usual features; for each patch, a class token that ends on that patch alone; and its real attention."""
        block, seen = self.backbone.blocks[-1], []
        with block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            usual = self(Pixels(stills))
        attention, extra = block.attn, self.shape.extra
        query, key, value = attention.qkv(block.norm1(seen[0])).unflatten(2, (3, attention.num_heads, -1)).unbind(2)
        scores = (attention.q_norm(query[:, :1]) * attention.k_norm(key)).sum(dim=3).float() * attention.scale
        tokens = seen[0][:, :1] + block.ls1(attention.proj(attention.norm(value[:, extra:].flatten(2))))
        tokens = self.backbone.norm(tokens + block.ls2(block.mlp(block.norm2(tokens))))
        boxes = _boxes(self.shape, 1, tokens.device)[extra:].expand(len(tokens), -1, -1)
        return usual, VisualFeatures(tokens, boxes), scores.softmax(dim=1).mean(dim=2)[:, extra:]

    def _normalised(self, images: Tensor) -> Tensor:
        scale, shift = _normalisation(self.shape, images.shape[2], images.device)
        rows = images.flatten(2).float().mul_(scale).add_(shift)  # whole rows vectorise; triples of channels do not
        return rows.to(next(self.parameters()).dtype).view(images.shape).permute(0, 3, 1, 2)

    def _whole(self, images: Tensor, pool: int) -> Tensor:
        tokens, side = backbones.tokens(self.backbone, images), self.shape.side
        if pool == 1:
            return tokens
        extra, grid = tokens.split([self.shape.extra, side * side], dim=1)
        pooled = avg_pool2d(grid.unflatten(1, (side, side)).permute(0, 3, 1, 2), pool, ceil_mode=True)
        return torch.cat([extra, pooled.flatten(2).transpose(1, 2)], dim=1)

    def _kept(self, images: Tensor, cells: Tensor, pool: int) -> Tensor:
        vit, extra = self.backbone, self.shape.extra
        patches = _patches_of_cells(self.shape.side, pool, cells.device)[cells].flatten(1)
        x = vit.norm_pre(self._picked(vit._pos_embed(vit.patch_embed(images)), patches))
        x = timm.models.checkpoint_seq(vit.blocks, x) if vit.grad_checkpointing else vit.blocks(x)
        x = vit.norm(x)
        return torch.cat([x[:, :extra], x[:, extra:].unflatten(1, (-1, pool**2)).mean(dim=2)], dim=1)

    def _picked(self, tokens: Tensor, chosen: Tensor | None) -> Tensor:
        """The class tokens, and the `chosen` [batch, n] of those after them."""
        if chosen is None:
            return tokens
        extra = torch.arange(self.shape.extra, device=chosen.device).expand(len(chosen), -1)
        index = torch.cat([extra, chosen + self.shape.extra], dim=1)
        return tokens.gather(1, index[:, :, None].expand(-1, -1, tokens.shape[2]))


# Constants are made once for each device, since a copy from the host would stall a GPU. They are not buffers, which
# DeepSpeed rounds to bf16.


@cache
def _normalisation(shape: TowerShape, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    mean, std = (torch.tensor(values * width, device=device) for values in (shape.mean, shape.std))
    return 1 / (255 * std), -mean / std


@cache
def _boxes(shape: TowerShape, pool: int, device: torch.device) -> Tensor:
    corners = torch.cartesian_prod(*[torch.arange(0, shape.side, pool)] * 2).flip(1)
    cells = torch.cat([corners, corners + pool], dim=1).div(shape.side).clamp(max=1)
    return torch.cat([whole_boxes(1, shape.extra)[0], cells]).to(device)


@cache
def _times(frames: int, parts: int, device: torch.device) -> Tensor:
    return torch.tensor(even_times(frames)).repeat_interleave(parts).to(device)


@cache
def _patches_of_cells(side: int, pool: int, device: torch.device) -> Tensor:
    """[cells, pool²]"""
    patches = torch.arange(side * side).view(side // pool, pool, side // pool, pool)
    return patches.transpose(1, 2).reshape(-1, pool * pool).to(device)
