"""Hugging Face's SmolVLM and SmolVLM2 (Marafioti et al. 2025), which are Idefics3 models.

They are SigLIP, a pixel shuffle and one matrix, under a Llama whose attention is causal over the image too.
"""

import json
from dataclasses import replace
from pathlib import Path

import torch

from vlp.data.text.chat import ChatSpec, chat_tokenizer
from vlp.data.text.tokenizer import Tokenizer
from vlp.decoding import Decoding
from vlp.errors import UserError
from vlp.models.config import Architecture
from vlp.models.convert import llama, vision
from vlp.models.convert.hub import image_processor_settings, load_published_weights, quiet_transformers
from vlp.models.convert.names import WeightNames
from vlp.models.language.llama import Spec
from vlp.models.spec import ModelSpec, VisionEncoderSpec, Weights

MODEL_TYPES = ("idefics3", "smolvlm")
DECODING = Decoding(beam_size=1, max_length=64)
_FRAMES = 4  # A frame costs as much as a picture, and a clip gets this many unless the user asks for more.
_BACKBONE = "vision_encoder.backbone."


def weight_names(language_model: Spec) -> WeightNames:
    return WeightNames(
        {
            **vision.clip_names(_BACKBONE, "model.vision_model."),
            "projector.features": "model.connector.modality_projection.proj",
            **llama.transformer_names("model.text_model", language_model),
        }
    )


def read_spec(folder: Path) -> ModelSpec:
    config = quiet_transformers().AutoConfig.from_pretrained(folder)
    if config.text_config.model_type not in llama.MODEL_TYPES:
        raise UserError(
            f"{folder} has a {config.text_config.model_type} language model, which is not of Llama's family"
        )
    encoder, processor = config.vision_config, image_processor_settings(folder)
    backbone = vision.timm_model(encoder, str(folder))
    architecture = Architecture(
        tower=backbone.name,
        tower_options=backbone.options,
        image_size=encoder.image_size,
        pool=config.scale_factor,
        pooling="shuffle",
        frames=_FRAMES,
        clip_pool=1,
    )
    grid_size = encoder.image_size // encoder.patch_size
    vision_encoder = VisionEncoderSpec(
        width=encoder.hidden_size,
        grid_size=grid_size,
        class_tokens=0,
        mean=tuple(processor.get("image_mean", (0.5,) * 3)),
        std=tuple(processor.get("image_std", (0.5,) * 3)),
        flops=vision.transformer_flops(encoder, grid_size**2),
        lanczos=processor.get("resample", 1) == 1,
        pooled_vector="removed",
    )
    tied_head = bool(getattr(config, "tie_word_embeddings", False))
    language_model = replace(llama.language_model_spec(config.text_config, str(folder)), tied_head=tied_head)
    feature_width = encoder.hidden_size * config.scale_factor**2
    return ModelSpec(
        architecture, language_model, vision_encoder, feature_width, chat=_chat(folder, config.model_type)[1]
    )


def read_weights(folder: Path, spec: ModelSpec) -> Weights:
    assert isinstance(spec.language_model, Spec)
    weights = weight_names(spec.language_model).to_ours(load_published_weights(str(folder)))
    if spec.language_model.tied_head:
        weights.pop("lm_head.weight", None)
    return vision.with_timm_shapes(weights, _BACKBONE) | {"projector.centre": torch.zeros(spec.feature_width)}


def read_tokenizer(folder: Path) -> Tokenizer:
    return _chat(folder, "")[0]


def _chat(folder: Path, model_type: str) -> tuple[Tokenizer, ChatSpec]:
    if not (file := folder / "tokenizer.json").exists():
        raise UserError(f"{folder} has no tokenizer.json; save the processor beside the model")
    chat = ChatSpec(opening="<|im_start|>", end_of_turn="<end_of_utterance>", timestamps=model_type == "smolvlm")
    exported = json.loads((folder / "config.json").read_bytes()).get("vlp_chat", {})  # `vlp export` writes this.
    return chat_tokenizer(file.read_text(encoding="utf-8"), replace(chat, **exported))
