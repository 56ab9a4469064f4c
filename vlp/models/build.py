"""The three ways to a network: new, from stored weights, and changed from another."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn
from torch.nn.functional import interpolate
from torch.nn.modules.module import register_module_parameter_registration_hook

from vlp.data.media.features import FeatureWidths
from vlp.data.shapes import WORDS
from vlp.data.text.tokenizer import Tokenizer
from vlp.errors import UserError, some
from vlp.models import backbones
from vlp.models.convert.bert import Weights, load_bert
from vlp.models.classic import decoder_named
from vlp.models.config import ModelSpec, ModelConfig, StackShape
from vlp.models.network import Network
from vlp.models.unified import UnifiedModel

log = logging.getLogger(__name__)

_GIVEN_BY_WEIGHTS = ("tower", "tower_options", "bert", "width", "depth", "heads", "decoder", "encoder", "decoder_width")


def new_network(config: ModelConfig, stored: FeatureWidths | None = None) -> tuple[Network, Tokenizer]:
    """With the widths of `stored` features it takes those, and has no tower."""
    stack, tokenizer, weights = load_bert(config.bert) if config.bert else _from_scratch(config)
    if config.decoder and (width := config.decoder_width):
        stack = replace(stack, width=width, inner_width=4 * width, heads=math.gcd(width, 8))
    backbone = None if stored else backbones.create(config, bool(config.tower_pretrained))
    tower = backbones.measure(backbone, config) if backbone else None
    total, flow, has_boxes = stored or FeatureWidths(tower.width if tower else 0)
    network = _network(ModelSpec(config, stack, tower, total, flow_width=flow, trained_on_boxes=has_boxes), backbone)
    network.start_from(weights)
    return network, tokenizer


def stored_network(spec: ModelSpec, weights: Weights, name: str) -> Network:
    with _no_storage():
        network = _network(spec, backbones.create(spec.config, pretrained=False) if spec.tower else None)
    expected = {key: value.shape for key, value in network.state_dict().items()}
    if unused := weights.keys() - expected.keys():
        raise UserError(f"{name} has weights that the model does not use: {some(sorted(unused))}")
    if wrong := [key for key in expected if key not in weights or weights[key].shape != expected[key]]:
        raise UserError(f"{name} lacks these weights, or has them in another size: {some(wrong)}")
    network.load_state_dict({key: value.clone() for key, value in weights.items()}, assign=True)
    return network


def adapted(source: Network, config: ModelConfig, stored: FeatureWidths | None = None) -> Network:
    """The same weights at another image size, pooling or number of frames, or on stored features."""
    old = source.spec
    for name in _GIVEN_BY_WEIGHTS:
        if getattr(config, name) != getattr(old.config, name):
            raise UserError(f"--model.{name} cannot differ from the starting model's {getattr(old.config, name)!r}")
    total, flow, has_boxes = stored or FeatureWidths(old.visual_width)
    spec = replace(old, config=config, tower=None, visual_width=total, flow_width=flow, trained_on_boxes=has_boxes)
    backbone = None
    if not stored:
        if not (source.tower and old.tower):
            raise UserError("the starting model takes stored features; give a folder or table of those, not of images")
        backbone = backbones.resized(source.tower.backbone, old.config, config)
        measured = backbones.measure(backbone, config)
        resize_to = old.resize_to and old.resize_to * config.image_size // old.config.image_size
        tower = replace(old.tower, side=measured.side, flops=measured.flops)
        spec = replace(spec, tower=tower, resize_to=resize_to)
    network = _network(spec, backbone)
    weights = {key: value for key, value in source.state_dict().items() if not key.startswith("tower.")}
    if (times := weights.get("projector.times")) is not None:
        weights["projector.times"] = interpolate(times.T[None], config.frames, mode="linear")[0].T
    shapes = {key: value.shape for key, value in network.state_dict().items()}
    kept = {key: value for key, value in weights.items() if shapes.get(key) == value.shape}
    network.load_state_dict(kept, strict=False)
    if new := [key for key in shapes if key not in kept and not key.startswith("tower.")]:
        log.warning("--init lacks these weights, or has them in another shape, so they are new: %s", ", ".join(new))
    if unused := [key for key in weights if key not in shapes] + ["its tower"] * bool(stored and source.tower):
        log.warning("--init has weights that this model does not use: %s", ", ".join(unused))
    return network


def _from_scratch(config: ModelConfig) -> tuple[StackShape, Tokenizer, Weights]:
    if config.width % config.heads:
        raise UserError(f"--model.width ({config.width}) must be a multiple of --model.heads ({config.heads})")
    tokenizer = Tokenizer.spelling(WORDS)
    positions = max(256, (config.max_tokens or 0) + 1)
    return (
        StackShape(len(tokenizer), positions, config.width, config.depth, config.heads, 4 * config.width),
        tokenizer,
        {},
    )


def _network(spec: ModelSpec, backbone: nn.Module | None) -> Network:
    max_tokens = spec.config.max_tokens or spec.stack.positions - 1
    if max_tokens >= spec.stack.positions:
        raise UserError(f"--model.max_tokens must be under {blueprint.stack.positions}, the stack's positions")
    spec = replace(spec, config=replace(spec.config, max_tokens=max_tokens))
    return (decoder_named(name) if (name := spec.config.decoder) else UnifiedModel)(spec, backbone)


@contextmanager
def _no_storage() -> Iterator[None]:
    """Spares the seconds that random weights take. Buffers stay real, since not all of them are stored."""

    def without_storage(module: nn.Module, name: str, value: nn.Parameter) -> Any:
        return nn.Parameter(value.to("meta"))

    with register_module_parameter_registration_hook(without_storage):
        yield
