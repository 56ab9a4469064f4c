"""The vision encoder (vision tower), which turns pixels into a grid of features with any timm ViT or CNN."""

import math
from functools import cache
from typing import Any, Self

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from vlp.data.media.tensors import Pixels, VisualFeatures, even_times, whole_boxes
from vlp.models.backbones import with_class_tokens
from vlp.models.config import Architecture
from vlp.models.projector import dtype_of
from vlp.models.spec import VisionEncoderSpec


class VisionEncoder(nn.Module):
    """Gives the backbone's class tokens, and then its grid, averaged in squares of `pool` × `pool` patches.

    Training may drop some of those pooled patches, as FLIP drops patches (Li et al. 2023). A plain ViT then never sees
    them. Other backbones, and grids that the squares do not divide, are run whole. Then only the language model has
    less to do.
    """

    def __init__(self, backbone: nn.Module, spec: VisionEncoderSpec, architecture: Architecture) -> None:
        super().__init__()
        self.backbone: Any = backbone
        self.spec, self.architecture = spec, architecture

    def extra_repr(self) -> str:
        """Return the settings that the features depend on, beside the weights."""
        chosen = self.architecture
        return f"{chosen.tower}, {chosen.tower_options}, pool={self.pool(1)} or {self.pool(chosen.frames)}, {self.spec}"

    @property
    def frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters())

    def pool(self, frames: int) -> int:
        """Return the side of the squares, in patches, for an image or for a clip of so many frames."""
        pool = self.architecture.pool * (self.architecture.clip_pool if frames > 1 else 1)
        return min(self.spec.grid_size, pool)

    def pooled_patches(self, frames: int) -> int:
        """Return the number of pooled patches in each frame."""
        return math.ceil(self.spec.grid_size / self.pool(frames)) ** 2

    def skips_dropped_patches(self, frames: int) -> bool:
        return type(self.backbone) is VisionTransformer and self.spec.grid_size % self.pool(frames) == 0

    def train(self, mode: bool = True) -> Self:
        super().train(mode and not self.frozen)
        # With batch statistics, a sample's loss would depend on its micro-batch, and so on the number of ranks.
        for module in self.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def forward(self, pixels: Pixels) -> VisualFeatures:
        """Turn uint8 [batch, frames, height, width, 3] into features [batch, frames × tokens a frame, width]."""
        batch, frames = pixels.values.shape[:2]
        images, pool = self._normalised(pixels.values.flatten(0, 1)), self.pool(frames)
        kept = None if pixels.kept_patches is None else pixels.kept_patches.repeat_interleave(frames, dim=0)
        if kept is not None and self.skips_dropped_patches(frames):
            features = self._encode_kept(images, kept, pool)
        else:
            features = with_class_tokens(self._encode_whole(images, pool), kept, self.spec.class_tokens)
        boxes = token_boxes(self.spec, pool, images.device).expand(len(images), -1, -1)
        boxes = with_class_tokens(boxes, kept, self.spec.class_tokens)
        times = None if frames == 1 else _token_times(frames, features.shape[1], images.device).expand(batch, -1)
        return VisualFeatures(features.reshape(batch, -1, features.shape[-1]), boxes.reshape(batch, -1, 4), times)

    def _normalised(self, images: Tensor) -> Tensor:
        scale, shift = _normalisation(self.spec, images.shape[2], images.device)
        # Whole rows vectorise, and triples of channels do not.
        rows = images.flatten(2).float().mul_(scale).add_(shift)
        return rows.to(dtype_of(self)).view(images.shape).permute(0, 3, 1, 2)

    def _encode_whole(self, images: Tensor, pool: int) -> Tensor:
        tokens, side = self.backbone(images), self.spec.grid_size
        if pool == 1:
            return tokens
        class_tokens, grid = tokens.split([self.spec.class_tokens, side * side], dim=1)
        pooled = avg_pool2d(grid.unflatten(1, (side, side)).permute(0, 3, 1, 2), pool, ceil_mode=True)
        return torch.cat([class_tokens, pooled.flatten(2).transpose(1, 2)], dim=1)

    def _encode_kept(self, images: Tensor, kept: Tensor, pool: int) -> Tensor:
        patches = _patches_of_squares(self.spec.grid_size, pool, kept.device)[kept].flatten(1)
        tokens = self.backbone(images, patches)
        class_tokens, squares = tokens.split([self.spec.class_tokens, patches.shape[1]], dim=1)
        return torch.cat([class_tokens, squares.unflatten(1, (-1, pool**2)).mean(dim=2)], dim=1)


# The constants below are made once for each device, since a copy from the host would stall a GPU. They are not buffers,
# which DeepSpeed would round to bf16.


@cache
def token_boxes(spec: VisionEncoderSpec, pool: int, device: torch.device) -> Tensor:
    """Return the box of each class token, which is the whole picture, and of each pooled patch: [tokens, 4]."""
    corners = torch.cartesian_prod(*[torch.arange(0, spec.grid_size, pool)] * 2).flip(1)
    squares = torch.cat([corners, corners + pool], dim=1).div(spec.grid_size).clamp(max=1)
    return torch.cat([whole_boxes(1, spec.class_tokens)[0], squares]).to(device)


@cache
def _normalisation(spec: VisionEncoderSpec, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the scale and the shift of each value in a row of `width` pixels."""
    mean, std = (torch.tensor(values * width, device=device) for values in (spec.mean, spec.std))
    return 1 / (255 * std), -mean / std


@cache
def _token_times(frames: int, tokens_a_frame: int, device: torch.device) -> Tensor:
    return torch.tensor(even_times(frames)).repeat_interleave(tokens_a_frame).to(device)


@cache
def _patches_of_squares(side: int, pool: int, device: torch.device) -> Tensor:
    """Return the patches that are averaged into each pooled patch: [pooled patches, pool²]."""
    patches = torch.arange(side * side).view(side // pool, pool, side // pool, pool)
    return patches.transpose(1, 2).reshape(-1, pool * pool).to(device)
