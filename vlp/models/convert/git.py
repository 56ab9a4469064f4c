"""Microsoft's GIT (Wang et al. 2022), which is our model with an untied head and a few weights at zero."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from vlp.data.text.tokenizer import Tokenizer
from vlp.decoding import Decoding
from vlp.errors import UserError
from vlp.models.config import Architecture
from vlp.models.convert import vision
from vlp.models.convert.bert import language_model_spec, transformer_names
from vlp.models.convert.hub import image_processor_settings, load_published_weights, load_tokenizer, quiet_transformers
from vlp.models.convert.names import WeightNames
from vlp.models.projector import BOX_ENCODING_WIDTH
from vlp.models.spec import ModelSpec, VisionEncoderSpec, Weights

MODEL_TYPES = ("git",)
DECODING = Decoding(max_length=40)  # This is how many tokens GIT's authors generate at most.

_BACKBONE, _CLIP = "vision_encoder.backbone.", "git.image_encoder.vision_model"
NAMES = WeightNames(
    {
        **vision.clip_names(_BACKBONE, f"{_CLIP}."),
        "projector.features": "git.visual_projection.visual_projection.0",
        "projector.norm": "git.visual_projection.visual_projection.1",
        **transformer_names("git"),
        "lm_head": "output",
    }
)
_TIME_EMBEDDING = re.compile(r"git\.img_temp[oe]ral_embedding\.(\d+)")  # The published files have the misspelling.
# Loading a published video checkpoint with transformers, and saving it again, leaves its time embedding uninitialised.
_HOW_TO_CONVERT = (
    "convert the original pytorch_model.bin, keeping its weights' names, with `safetensors.torch.save_file("
    "{name: value.clone().contiguous() for name, value in torch.load('pytorch_model.bin', 'cpu', weights_only=True)"
    ".items()}, 'model.safetensors')`, not with transformers"
)
_PLAUSIBLE_WEIGHTS = (1e-20, 1e3)  # Pointers and counts that are read as floats lie outside these magnitudes.


def read_spec(folder: Path) -> ModelSpec:
    git = quiet_transformers().AutoConfig.from_pretrained(folder)
    encoder = git.vision_config
    backbone = vision.timm_model(encoder, str(folder))
    architecture = Architecture(
        tower=backbone.name,
        tower_options=backbone.options,
        image_size=encoder.image_size,
        frames=git.num_image_with_embedding or 1,
        clip_pool=1 if git.num_image_with_embedding else 2,
        width=git.hidden_size,
        depth=git.num_hidden_layers,
        heads=git.num_attention_heads,
    )
    language_model = replace(language_model_spec(git, str(folder)), tied_head=False, head_transform=False)
    return ModelSpec(architecture, language_model, _vision_encoder_spec(encoder, folder), encoder.hidden_size)


def read_weights(folder: Path, spec: ModelSpec) -> Weights:
    published = _published_weights(folder)
    times = {int(found[1]): published.pop(key) for key in list(published) if (found := _TIME_EMBEDDING.fullmatch(key))}
    weights = NAMES.to_ours(published)
    if times:
        weights["projector.times"] = torch.stack([times[frame].flatten() for frame in sorted(times)])
        _check_time_embedding(weights, folder)
    weights = vision.with_timm_shapes(weights, _BACKBONE)
    if "lm_head.weight" not in weights and json.loads((folder / "config.json").read_bytes()).get("tie_word_embeddings"):
        weights["lm_head.weight"] = weights["language_model.token_embedding.weight"]
    width = spec.language_model.width
    return weights | {
        "language_model.segment_embedding.weight": torch.zeros(2, width),
        "projector.centre": torch.zeros(spec.feature_width),
        "projector.summary.weight": torch.zeros(width, spec.feature_width),
        "projector.boxes.weight": torch.zeros(width, BOX_ENCODING_WIDTH),
    }


def read_tokenizer(folder: Path) -> Tokenizer:
    return load_tokenizer(str(folder))


def _published_weights(folder: Path) -> Weights:
    if not any(folder.glob("model*.safetensors")):
        raise UserError(f"{folder} has no model.safetensors, and vlp opens no pickles; {_HOW_TO_CONVERT}")
    return {
        re.sub(r"^git\.image_encoder\.(vision_model\.)?", f"{_CLIP}.", key): value  # Versions differ in this.
        for key, value in load_published_weights(str(folder)).items()
    }


def _check_time_embedding(weights: Weights, folder: Path) -> None:
    """Refuse a time embedding that is uninitialised memory: absurd numbers, or zeros in a model that was trained."""
    sizes, (least, most) = weights["projector.times"].abs(), _PLAUSIBLE_WEIGHTS
    absurd = ~((sizes == 0) | ((sizes > least) & (sizes < most)))
    was_trained = weights.get("projector.norm.bias", torch.zeros(1)).any()
    if absurd.any() or (was_trained and not sizes.any(dim=1).all()):
        raise UserError(f"{folder} lost its time embedding when transformers saved it again; {_HOW_TO_CONVERT}")


def _vision_encoder_spec(encoder: Any, folder: Path) -> VisionEncoderSpec:
    processor, grid_size = image_processor_settings(folder), encoder.image_size // encoder.patch_size
    return VisionEncoderSpec(
        width=encoder.hidden_size,
        grid_size=grid_size,
        class_tokens=1,
        mean=tuple(processor.get("image_mean", OPENAI_CLIP_MEAN)),
        std=tuple(processor.get("image_std", OPENAI_CLIP_STD)),
        flops=vision.transformer_flops(encoder, grid_size**2 + 1),
        resize_to=_shorter_side(processor, encoder.image_size, folder),
    )


def _shorter_side(processor: dict[str, Any], image_size: int, folder: Path) -> int | None:
    """Return the shorter side before the centre crop, or None where the whole picture is squeezed into the square."""
    size = processor.get("size", image_size)
    shorter = size if isinstance(size, int) else size.get("shortest_edge")
    if shorter is None and size.get("height") == size.get("width") == image_size:
        return None
    if shorter is None or shorter < image_size:
        raise UserError(f"{folder} resizes images to {size}, but its model takes {image_size} pixels a side")
    return shorter
