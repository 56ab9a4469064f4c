"""Attention on a CPU without AMX, where torch's fused bf16 kernel is two to six times slower than plain products."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from vlp.models.attention import DotProductAttention

_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))


def fused_is_faster(x: Tensor) -> bool:
    in_bf16 = x.dtype == torch.bfloat16 or torch.is_autocast_enabled("cpu")
    return _HAS_AMX or not (x.is_cpu and in_bf16)


class FastAttention(DotProductAttention):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if fused_is_faster(query):
            return super().forward(query, key, value, mask)
        batch, heads, length, head_width = query.shape
        # The heads that share their keys are taken as one longer query, so the keys need no copies.
        in_groups = (query * head_width**-0.5).reshape(batch, key.shape[1], -1, head_width)
        scores = (in_groups @ key.mT).view(batch, heads, length, -1)
        if mask is not None:
            scores += (torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask).to(scores.dtype)
        attended = scores.softmax(dim=-1).view(*in_groups.shape[:3], -1) @ value
        return attended.view(batch, heads, length, -1).transpose(1, 2).flatten(2)


def choose_timm_attention(module: nn.Module) -> None:
    """Have a timm model make the same choice before each call. Any other module is left alone."""
    if hasattr(module, "pretrained_cfg") and not hasattr(module, "fusable_attentions"):
        fusable = [layer for layer in module.modules() if getattr(layer, "fused_attn", False)]
        vars(module)["fusable_attentions"] = fusable
        module.register_forward_pre_hook(_set_fused_attention)


def _set_fused_attention(backbone: Any, inputs: tuple[Tensor, ...]) -> None:
    fused = fused_is_faster(inputs[0])
    for attention in backbone.fusable_attentions:
        attention.fused_attn = fused
