"""LoRA (Hu et al. 2022), through peft: the language model's linear layers stay frozen and gain a low-rank update.

A checkpoint holds the adapters beside the frozen weights, so that training can go on. Everywhere else they are merged.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from vlp.models.network import Network
from vlp.models.spec import Weights
from vlp.models.unified import require_unified
from vlp.settings import within

SCALE = 2  # This is alpha over the rank.
_ADAPTER = re.compile(r"(?P<layer>.+)\.lora_(?P<factor>[AB])\.default\.weight")


@dataclass
class LoraConfig:
    """Training with low-rank adapters.

    Args:
        rank: Train adapters of this rank on the language model, in place of its own weights. With 0, train those.
    """

    rank: int = 0

    def __post_init__(self) -> None:
        within(0, 1024, "--lora.", self, "rank")


def add_adapters(network: Network, rank: int) -> None:
    """Freeze the language model and the LM head, and give each linear layer of the blocks an adapter."""
    import peft  # It imports transformers, which takes seconds.

    unified = require_unified(network)
    blocks = unified.language_model.blocks
    layers = [name for name, module in blocks.named_modules() if isinstance(module, nn.Linear)]
    unified.language_model.requires_grad_(False)
    unified.lm_head.requires_grad_(False)
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=SCALE * rank, target_modules=layers), blocks)


def adapter_rank(weights: Weights) -> int:
    """Return the rank of the adapters among `weights`, or 0 if there are none."""
    return next((len(down) for _, down in _down_projections(weights)), 0)


def without_adapters(weights: Weights) -> Weights:
    """Return the frozen weights alone, by the names that they have in a plain network."""
    return {name.replace(".base_layer.", "."): value for name, value in weights.items() if not _ADAPTER.fullmatch(name)}


def merged(weights: Weights) -> Weights:
    """Return the weights of a plain network that computes the same. With no adapters, these are the same weights."""
    plain = without_adapters(weights)
    for layer, down in _down_projections(weights):
        up = weights[f"{layer}.lora_B.default.weight"]
        plain[f"{layer}.weight"] = plain[f"{layer}.weight"].addmm(up, down, alpha=SCALE)
    return plain


def _down_projections(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Yield the name of each adapted layer, with its adapter's first matrix: [rank, inputs]."""
    for name, value in weights.items():
        if (found := _ADAPTER.fullmatch(name)) and found["factor"] == "A":
            yield found["layer"], value
