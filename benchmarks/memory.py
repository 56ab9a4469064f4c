"""Each preset's weights, and the bytes that a bf16 step keeps for its backward pass, with a GPU's attention kernel."""

from unittest.mock import patch

import torch
import yaml

from vlp.cli.settings import CONFIGS
from vlp.data.batch import pack
from vlp.data.media.tensors import Pixels
from vlp.data.text.sequences import causal_sequence
from vlp.kernels import attention
from vlp.models.backbones import new_backbone
from vlp.models.config import ModelConfig
from vlp.models.spec import LanguageModelSpec, ModelSpec
from vlp.models.unified import UnifiedModel
from vlp.train.setup import make_trainable

# These are the width, the depth and the heads of each preset's BERT.
BERT_SIZES = {"small": (384, 6, 12), "base": (768, 12, 12), "large": (1024, 24, 16)}
TOKENS = 16


def network_of(preset: str) -> UnifiedModel:
    """Return the preset's network with random weights, and with its dropout and the fast kernels."""
    config = ModelConfig(**yaml.safe_load((CONFIGS / "models" / f"{preset}.yaml").read_text()))
    backbone, vision = new_backbone(config, pretrained=False)
    width, depth, heads = BERT_SIZES[preset]
    bert = LanguageModelSpec(
        vocabulary_size=30522, max_positions=512, width=width, depth=depth, heads=heads, mlp_width=4 * width
    )
    network = UnifiedModel(ModelSpec(config.architecture, bert, vision, vision.width), backbone)
    make_trainable(network, config)
    return network.bfloat16().train()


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
    for preset in BERT_SIZES:
        network = network_of(preset)
        trained = sum(value.numel() for value in network.parameters() if value.requires_grad)
        frozen = sum(value.numel() for value in network.parameters()) - trained
        pair = kept_bytes(network, 2) - kept_bytes(network, 1)
        print(f"{preset}: {trained / 1e6:.0f} million trained, {frozen / 1e6:.0f} frozen; {pair / 1e6:.0f} MB a pair")
