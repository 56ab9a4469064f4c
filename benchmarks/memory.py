"""Each preset's weights, and the bytes that a bf16 step keeps for its backward pass, with a GPU's attention kernel."""

from unittest.mock import patch

import torch
import yaml

from vlp.cli.settings import CONFIGS
from vlp.data.batch import pack
from vlp.data.media.tensors import Pixels
from vlp.data.text.sequences import causal_sequence
from vlp.models import attention, backbones
from vlp.models.config import ModelConfig, ModelSpec, StackShape
from vlp.models.unified import UnifiedModel

STACKS = {"small": (384, 6, 12), "base": (768, 12, 12), "large": (1024, 24, 16)}  # of the presets' BERTs
TOKENS = 16


def network_of(preset: str) -> UnifiedModel:
    config = ModelConfig(**yaml.safe_load((CONFIGS / "models" / f"{preset}.yaml").read_text()))
    backbone, (width, depth, heads) = backbones.create(config, pretrained=False), STACKS[preset]
    tower, stack = backbones.measure(backbone, config), StackShape(30522, 512, width, depth, heads, 4 * width)
    return UnifiedModel(ModelSpec(config, stack, tower, tower.width), backbone).bfloat16().train()


def kept_bytes(network: UnifiedModel, pairs: int) -> int:
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    pixels = Pixels(torch.zeros(pairs, 1, 224, 224, 3, dtype=torch.uint8))
    with (
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        patch.object(attention, "_HAS_AMX", True),
    ):
        network(network.see(pixels), pack([[causal_sequence(0, [1] * TOKENS)]] * pairs))
    return sum(storage.nbytes() for storage in storages.values())


if __name__ == "__main__":
    for preset in STACKS:
        network = network_of(preset)
        trained = sum(value.numel() for value in network.parameters() if value.requires_grad)
        frozen = sum(value.numel() for value in network.parameters()) - trained
        pair = kept_bytes(network, 2) - kept_bytes(network, 1)
        print(f"{preset}: {trained / 1e6:.0f} million trained, {frozen / 1e6:.0f} frozen; {pair / 1e6:.0f} MB a pair")
