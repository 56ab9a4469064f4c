"""Writing a unified captioner as ONNX graphs, with the settings and the tokenizer that run them."""

import json
import logging
import warnings
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from vlp.data.media.tensors import Inputs, Pixels
from vlp.data.text.cleaning import WORDPIECE_SPACES
from vlp.data.text.sequences import VISUAL_SLOT
from vlp.errors import UserError
from vlp.export.check import Reference, clip_template, never_written, noise, reference, require_agreement
from vlp.export.graphs import Decoder, FeatureEncoder, PictureEncoder, PixelEncoder
from vlp.export.text import is_wordpiece, plain_tokenizer
from vlp.export.vit import resampling
from vlp.extras import require
from vlp.models.unified import UnifiedModel, require_unified
from vlp.pretrained import Model
from vlp.tasks.captioning.head import learned_styles
from vlp.tasks.captioning.samples import style_prompt

_OPSET = 20
_EXAMPLE_BATCH, _EXAMPLE_PICTURES = 2, 3  # torch would take a size of 1 for a constant.


class _Case(NamedTuple):
    """A kind of input, and the graph that encodes it."""

    encoder: str
    frames: int


def write(model: Model, folder: Path) -> None:
    """Write the graphs and check them in ONNX Runtime. The model's network is of no further use."""
    for library in ("onnx", "onnxscript", "onnxruntime"):
        require(library, "--format onnx", "export")
    network = model.network
    if not isinstance(network, UnifiedModel):
        raise UserError(
            f"ONNX export takes the unified model, and this is the baseline {network.spec.architecture.decoder}"
        )
    cases = _cases(model)
    # These runs also make the vision encoder's cached constants, which must not first be made from a trace's fakes.
    references = [reference(model, noise(model, case.frames)) for case in cases]

    for encoder, frames in cases:
        if not (path := folder / f"{encoder}.onnx").exists():
            _write_encoder(model, frames, path)
    decoder = Decoder(network, never_written(model))
    _write_decoder(decoder, network.spec.language_model.width, folder / "decoder.onnx")
    config = _config(model, decoder)
    (folder / "config.json").write_text(json.dumps(config))
    plain_tokenizer(model).save(str(folder / "tokenizer.json"))
    if network.vision_encoder:
        (folder / "caption.py").write_bytes((files("vlp.export") / "onnx_example.py").read_bytes())

    for case, expected in zip(cases, references, strict=True):
        log_probs = _run(folder, case, config, noise(model, case.frames), expected)
        require_agreement(
            model, expected, log_probs, f"ONNX Runtime, for {'a clip' if case.frames > 1 else 'an image'}"
        )


def _cases(model: Model) -> list[_Case]:
    """Return the kinds of input that the export takes: an image, and for a video model a clip."""
    spec, image = model.network.spec, _Case("encoder", frames=1)
    if spec.architecture.frames == 1 or (spec.chat and not clip_template(model)):
        return [image]
    frames_are_like_images = spec.chat and spec.architecture.clip_pool == 1
    return [image, _Case("encoder" if frames_are_like_images else "clip_encoder", spec.architecture.frames)]


def _config(model: Model, decoder: Decoder) -> dict[str, Any]:
    """Return what a program needs to know to run the graphs."""
    spec, tokenizer, chat = model.network.spec, model.tokenizer, model.chat
    return {
        "image_size": spec.architecture.image_size,
        "resize_to": model.image_processor.resize_to,
        "resample": resampling(model.network),
        "frames": spec.architecture.frames,
        "before_image": list(chat.spec.before_image) if chat else [],
        "after_image": list(chat.spec.after_image) if chat else [],
        "clip_template": clip_template(model),
        "prompt": chat.turn(chat.spec.caption_prompt) if chat else [tokenizer.specials.start],
        "after_question": chat.turn("") if chat else None,
        "styles": {style: style_prompt(tokenizer, style) for style in learned_styles(model.network)},
        "end_token": tokenizer.specials.end,
        "min_length": model.decoding.min_length,
        "max_length": model.decoding.max_length,
        "empty_cache": decoder.empty_cache_shape(batch=1),
        "replacements": _wordpiece_replacements() if is_wordpiece(tokenizer) else [],
    }


def _wordpiece_replacements() -> list[tuple[str, str]]:
    return [("^##", ""), *((pattern.pattern, replacement) for pattern, replacement in WORDPIECE_SPACES)]


def _named(inputs: Inputs) -> dict[str, Tensor]:
    """Return an encoder's inputs by their names in its graph."""
    if isinstance(inputs, Pixels):
        return {"pixels": inputs.values}
    named = {"features": inputs.features, "boxes": inputs.boxes}
    return named if inputs.times is None else named | {"times": inputs.times}


def _write_encoder(model: Model, frames: int, path: Path) -> None:
    network = require_unified(model.network)
    encoder: nn.Module
    axes: tuple[int, ...]
    if not network.vision_encoder:
        encoder, axes = FeatureEncoder(network), (0, 1)
    elif network.spec.chat and frames == 1:
        encoder, axes, frames = PictureEncoder(network), (0, 1), _EXAMPLE_PICTURES
    else:
        encoder, axes = PixelEncoder(network), (0,)
    inputs = _named(noise(model, frames, _EXAMPLE_BATCH))
    _write_graph(encoder, inputs, dict.fromkeys(inputs, axes), ["visual_tokens", "summary"], path)


def _write_decoder(decoder: Decoder, width: int, path: Path) -> None:
    cache_shape = decoder.empty_cache_shape(_EXAMPLE_BATCH)
    cache_shape[4] = 7
    inputs = {
        "tokens": torch.zeros(_EXAMPLE_BATCH, 3, dtype=torch.long),
        "visual_tokens": torch.zeros(_EXAMPLE_BATCH, 5, width),
        "summary": torch.zeros(_EXAMPLE_BATCH, width),
        "past": torch.zeros(cache_shape),
    }
    free_axes = {"tokens": (0, 1), "visual_tokens": (0, 1), "summary": (0,), "past": (2, 4)}
    _write_graph(decoder, inputs, free_axes, ["log_probs", "present"], path)


def _write_graph(
    module: nn.Module,
    inputs: dict[str, Tensor],
    free_axes: Mapping[str, tuple[int, ...]],
    outputs: list[str],
    path: Path,
) -> None:
    """Trace a module on example `inputs`, whose `free_axes` may have any size when the graph is run."""
    for library in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    shapes = {name: dict.fromkeys(axes, Dim.DYNAMIC) for name, axes in free_axes.items()}
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program: Any = torch.onnx.export(
                module.eval(),
                kwargs=inputs,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=shapes,
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"torch cannot write this model's {path.stem} as ONNX: {reason}") from None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # These hold stack traces, with the paths of the user's machine.
    program.save(path, external_data=True)


def _run(folder: Path, case: _Case, config: dict[str, Any], inputs: Inputs, expected: Reference) -> Tensor:
    """Return the graphs' log-probabilities after the prompt and after each expected token."""
    from onnxruntime import InferenceSession

    encoder, decoder = (InferenceSession(folder / f"{name}.onnx") for name in (case.encoder, "decoder"))
    visual_tokens, summary = encoder.run(None, {name: value.numpy() for name, value in _named(inputs).items()})
    prefix = config["before_image"] + [VISUAL_SLOT] * visual_tokens.shape[1] + config["after_image"]
    if case.frames > 1 and config["clip_template"]:
        prefix = config["clip_template"]
    past, steps = np.zeros(config["empty_cache"], np.float32), []
    for tokens in (prefix + config["prompt"], *([token] for token in expected.tokens)):
        feed = {"tokens": np.array([tokens]), "visual_tokens": visual_tokens, "summary": summary, "past": past}
        log_probs, past = decoder.run(None, feed)
        steps.append(torch.from_numpy(log_probs[0]))
    return torch.stack(steps)
