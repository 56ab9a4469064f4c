"""A model with a BERT language model as transformers' `GitForCausalLM`."""

from collections.abc import Iterator
from typing import Any

import torch
from tokenizers.processors import TemplateProcessing

from vlp.export.text import plain_tokenizer
from vlp.export.vit import BACKBONE, plain_vit, vision_config, vision_encoder_name
from vlp.models.convert.git import NAMES
from vlp.models.convert.hub import quiet_transformers
from vlp.models.spec import Weights
from vlp.pretrained import Model

CLASS_NAME = "GitForCausalLM"

_NEVER = -1e4  # With this bias a token has no probability, as if it were outside a limited LM head.


def obstacles(model: Model) -> Iterator[str]:
    """Yield the name of each part of this model that GIT has no place for."""
    network = model.network
    spec, architecture = network.spec, network.spec.architecture
    vit = plain_vit(network)
    if vit is None or vit.num_prefix_tokens != 1 or isinstance(vit.norm_pre, torch.nn.Identity):
        yield f"{vision_encoder_name(network)} in place of CLIP's"
    if spec.language_model.family != "bert":
        yield f"a {spec.language_model.family} language model"
    if architecture.pool > 1 or (architecture.frames > 1 and architecture.clip_pool > 1):
        yield "pooled patches"
    if network.projector.summary.weight.any():
        yield "the summary vector"
    if network.projector.boxes.weight.any():
        yield "box embeddings"
    if spec.language_model.head_transform:
        yield "the LM head's transform"


def config(model: Model) -> Any:
    spec, frames = model.network.spec.language_model, model.network.spec.architecture.frames
    return quiet_transformers().GitConfig(
        vision_config=vision_config(plain_vit(model.network)),
        vocab_size=spec.vocabulary_size,
        hidden_size=spec.width,
        num_hidden_layers=spec.depth,
        num_attention_heads=spec.heads,
        intermediate_size=spec.mlp_width,
        max_position_embeddings=spec.max_positions,
        layer_norm_eps=spec.norm_eps,
        num_image_with_embedding=frames if frames > 1 else None,
        bos_token_id=model.tokenizer.specials.start,
        eos_token_id=model.tokenizer.specials.end,
        tie_word_embeddings=False,
    )


def weights(model: Model, ours: Weights) -> Weights:
    """Return the weights by GIT's names. Two that GIT lacks are constant terms, which fold exactly into others."""
    ours = dict(ours)
    del ours["projector.summary.weight"], ours["projector.boxes.weight"]
    causal_segment = ours.pop("language_model.segment_embedding.weight")[0]
    projected_centre = ours["projector.features.weight"] @ ours.pop("projector.centre")
    if (allowed := model.network.lm_head.allowed_tokens) is not None:
        bias = ours["lm_head.bias"]
        ours["lm_head.bias"] = torch.full_like(bias, _NEVER).index_copy(0, allowed, bias[allowed])
    times = ours.pop("projector.times", ())
    ours |= {
        "language_model.position_embedding.weight": ours["language_model.position_embedding.weight"] + causal_segment,
        "projector.features.bias": ours["projector.features.bias"] - projected_centre,
        "lm_head.weight": ours["lm_head.weight"].clone(),
        f"{BACKBONE}cls_token": ours[f"{BACKBONE}cls_token"].flatten(),
        f"{BACKBONE}pos_embed": ours[f"{BACKBONE}pos_embed"][0],
    }
    time_embedding = {f"git.img_temporal_embedding.{frame}": row[None, None] for frame, row in enumerate(times)}
    return NAMES.to_theirs(ours) | time_embedding


def processor(model: Model) -> Any:
    """Return a processor whose tokenizer begins a text as GIT does, and does not end it, so that the model goes on."""
    transformers, specials = quiet_transformers(), model.tokenizer.specials
    backend = plain_tokenizer(model)
    start, end = backend.id_to_token(specials.start), backend.id_to_token(specials.end)
    backend.post_processor = TemplateProcessing(single=[start, "$A"], special_tokens=[(start, specials.start)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        cls_token=start,
        sep_token=end,
        pad_token=end,
        mask_token=backend.id_to_token(specials.mask),
        unk_token=backend.id_to_token(specials.unknown),
        model_input_names=["input_ids", "attention_mask"],
    )
    vision, size = model.network.spec.vision_encoder, model.network.spec.architecture.image_size
    assert vision is not None
    images = transformers.CLIPImageProcessor(
        size={"shortest_edge": vision.resize_to} if vision.resize_to else {"height": size, "width": size},
        crop_size=size,
        image_mean=list(vision.mean),
        image_std=list(vision.std),
    )
    return transformers.GitProcessor(images, tokenizer)


def caption_prompt(processor: Any) -> str:
    """Return the text that asks for a caption. GIT needs none."""
    return ""
