"""Transforms of whole transformer blocks: compiling, and activation checkpointing."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vlp.models.network import Network
from vlp.models.unified import UnifiedModel


def compile_blocks(network: Network, backend: str = "inductor") -> None:
    """Compile each block. Blocks share their code, so this takes seconds where the whole model would take minutes."""
    for block in getattr(network.vision_encoder.backbone, "blocks", ()) if network.vision_encoder else ():
        block.compile(backend=backend)
    for block in _language_blocks(network):
        compiled = torch.compile(block.forward, backend=backend, dynamic=True)
        block.forward = partial(_unless_cached, compiled, block.forward)


def checkpoint_activations(network: Network) -> None:
    """Keep only each block's input for the backward pass. That takes a third more arithmetic and far less memory."""
    if network.vision_encoder and not network.vision_encoder.frozen:
        network.vision_encoder.backbone.set_grad_checkpointing()
    for block in _language_blocks(network):
        block.forward = partial(_recomputed, block.forward)


def _language_blocks(network: Network) -> Iterable[nn.Module]:
    return network.language_model.blocks if isinstance(network, UnifiedModel) else ()


def _unless_cached(
    compiled: Callable[..., Tensor], plain: Callable[..., Tensor], hidden: Tensor, layout: Any, cache: Any = None
) -> Tensor:
    """Run generation uncompiled, since every length of the KV cache would need a graph of its own."""
    return compiled(hidden, layout) if cache is None else plain(hidden, layout, cache)


def _recomputed(forward: Callable[..., Tensor], *inputs: Any) -> Tensor:
    return checkpoint(forward, *inputs, use_reentrant=False) if torch.is_grad_enabled() else forward(*inputs)
