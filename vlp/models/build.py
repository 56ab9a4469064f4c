"""The three ways to a network: new, from stored weights, and changed from another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn
from torch.nn.functional import interpolate
from torch.nn.modules.module import register_module_parameter_registration_hook

from vlp.data.shapes import WORDS
from vlp.data.tokenizer import Tokenizer
from vlp.errors import UserError, some
from vlp.models import backbones
from vlp.models.bert import Weights, load_bert
from vlp.models.config import Blueprint, ModelConfig, StackShape
from vlp.models.unified import Unified

_GIVEN_BY_WEIGHTS = ("tower", "tower_options", "bert", "width", "depth", "heads")


def new_network(config: ModelConfig, feature_width: int | None = None) -> tuple[Unified, Tokenizer]:
    """With `feature_width` it takes stored features, and has no tower."""
    stack, tokenizer, weights = load_bert(config.bert) if config.bert else _from_scratch(config)
    backbone = None if feature_width else backbones.create(config, config.tower_pretrained)
    tower = backbones.measure(backbone, config) if backbone else None
    network = _initialised(Blueprint(config, stack, tower, tower.width if tower else feature_width or 0), backbone)
    network.load_state_dict(weights, strict=False)
    # The first layer then meets pictures at the scale that it knows from words.
    network.projector.norm.load_state_dict(network.stack.embedding_norm.state_dict())
    return network, tokenizer


def stored_network(blueprint: Blueprint, weights: Weights, name: str) -> Unified:
    with _no_storage():
        network = Unified(blueprint, backbones.create(blueprint.config, pretrained=False) if blueprint.tower else None)
    expected = {key: value.shape for key, value in network.state_dict().items()}
    if unused := weights.keys() - expected.keys():
        raise UserError(f"{name} has weights that the model does not use: {some(sorted(unused))}")
    if wrong := [key for key in expected if key not in weights or weights[key].shape != expected[key]]:
        raise UserError(f"{name} lacks these weights, or has them in another size: {some(wrong)}")
    network.load_state_dict({key: value.clone() for key, value in weights.items()}, assign=True)
    return network


def adapted(source: Unified, config: ModelConfig, feature_width: int | None = None) -> Unified:
    """The same weights at another image size, pooling or number of frames, or on stored features."""
    old = source.blueprint
    for name in _GIVEN_BY_WEIGHTS:
        if getattr(config, name) != getattr(old.config, name):
            raise UserError(f"--model.{name} cannot differ from the starting model's {getattr(old.config, name)!r}")
    blueprint = replace(old, config=config, tower=None, visual_width=feature_width or old.visual_width)
    backbone = None
    if not feature_width:
        if not (source.tower and old.tower):
            raise UserError("the starting model takes stored features; give a folder or table of those, not of images")
        backbone = backbones.resized(source.tower.backbone, old.config, config)
        measured = backbones.measure(backbone, config)
        resize_to = old.resize_to and old.resize_to * config.image_size // old.config.image_size
        tower = replace(old.tower, side=measured.side, flops=measured.flops)
        blueprint = replace(blueprint, tower=tower, resize_to=resize_to)
    network = _initialised(blueprint, backbone)
    weights = {key: value for key, value in source.state_dict().items() if not key.startswith("tower.")}
    if (times := weights.get("projector.times")) is not None:
        weights["projector.times"] = interpolate(times.T[None], config.frames, mode="linear")[0].T
    shapes = {key: value.shape for key, value in network.state_dict().items()}
    network.load_state_dict({key: value for key, value in weights.items() if shapes.get(key) == value.shape}, False)
    return network


def _from_scratch(config: ModelConfig) -> tuple[StackShape, Tokenizer, Weights]:
    if config.width % config.heads:
        raise UserError(f"--model.width ({config.width}) must be a multiple of --model.heads ({config.heads})")
    tokenizer = Tokenizer.spelling(WORDS)
    positions = max(256, config.max_tokens + 1)
    return (
        StackShape(len(tokenizer), positions, config.width, config.depth, config.heads, 4 * config.width),
        tokenizer,
        {},
    )


def _initialised(blueprint: Blueprint, backbone: nn.Module | None) -> Unified:
    if blueprint.config.max_tokens >= blueprint.stack.positions:
        raise UserError(f"--model.max_tokens must be under {blueprint.stack.positions}, the stack's positions")
    network = Unified(blueprint, backbone)
    spread = (3 * blueprint.stack.width) ** -0.5  # BERT's 0.02 at BERT's width
    for module in (*network.projector.modules(), *network.stack.modules(), *network.head.modules()):
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=spread)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)
    return network


@contextmanager
def _no_storage() -> Iterator[None]:
    """Spares the seconds that random weights take. Buffers stay real, since not all of them are stored."""

    def without_storage(module: nn.Module, name: str, value: nn.Parameter) -> Any:
        return nn.Parameter(value.to("meta"))

    with register_module_parameter_registration_hook(without_storage):
        yield
