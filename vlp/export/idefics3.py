"""A chat model, from SmolVLM or from an `lm` preset, as transformers' `Idefics3ForConditionalGeneration`."""

import json
import math
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch

from vlp.data.text.chat import IMAGE
from vlp.export.text import plain_tokenizer
from vlp.export.vit import BACKBONE, plain_vit, resampling, vision_config, vision_encoder_name
from vlp.models.convert.hub import quiet_transformers
from vlp.models.convert.smolvlm import weight_names
from vlp.models.language.llama import Spec
from vlp.models.spec import Weights
from vlp.pretrained import Model

CLASS_NAME = "Idefics3ForConditionalGeneration"

# This is SmolVLM's template. A turn that has an image and no text also gets the model's own prompt for a caption.
_CHAT_TEMPLATE = """\
{{- opening -}}
{%- for message in messages -%}
  {%- set content = message.content -%}
  {%- set parts = [{"type": "text", "text": content}] if content is string else content -%}
  {{- message.role | capitalize ~ (":" if parts[0].type == "image" else ": ") -}}
  {%- for part in parts -%}
    {{- "<image>" if part.type == "image" else part.text -}}
  {%- endfor -%}
  {%- if parts | rejectattr("type", "equalto", "image") | list | length == 0 -%}
    {{- caption_prompt -}}
  {%- endif -%}
  {{- end_of_turn ~ "\\n" -}}
{%- endfor -%}
{%- if add_generation_prompt -%}Assistant:{%- endif -%}
"""


def obstacles(model: Model) -> Iterator[str]:
    """Yield the name of each part of this model that Idefics3 has no place for."""
    network, architecture = model.network, model.network.spec.architecture
    vit = plain_vit(network)
    if vit is None or vit.num_prefix_tokens:
        yield f"{vision_encoder_name(network)} in place of SigLIP's"
    if architecture.pool != architecture.shuffled_side:
        yield "average pooling in place of a pixel shuffle"
    if architecture.frames > 1 and architecture.clip_pool > 1:
        yield f"the pooling of a clip's frames (clip_pool {architecture.clip_pool})"
    if not isinstance(network.spec.language_model, Spec):
        yield f"a {network.spec.language_model.family} language model"


def config(model: Model) -> Any:
    spec, end = _llama_spec(model), model.tokenizer.specials.end
    text_config = {
        "model_type": "qwen3" if spec.qk_norm else "qwen2" if spec.qkv_bias else "llama",
        "vocab_size": spec.vocabulary_size,
        "hidden_size": spec.width,
        "num_hidden_layers": spec.depth,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_width,
        "intermediate_size": spec.mlp_width,
        "max_position_embeddings": 2 * spec.max_positions,  # Our count leaves out the half that is kept for the prefix.
        "rms_norm_eps": spec.norm_eps,
        "rope_parameters": _rope_parameters(spec),
        "tie_word_embeddings": spec.tied_head,
        "bos_token_id": None,
        "eos_token_id": end,
    }
    return quiet_transformers().Idefics3Config(
        text_config=text_config,
        vision_config=vision_config(plain_vit(model.network)),
        scale_factor=model.network.spec.architecture.shuffled_side,
        image_token_id=plain_tokenizer(model).token_to_id(IMAGE),
        pad_token_id=end,
        tie_word_embeddings=spec.tied_head,
        vlp_chat=_chat_texts(model),
    )


def weights(model: Model, ours: Weights) -> Weights:
    """Return the weights by Idefics3's names. Every patch has the same centre, which folds into the last norm."""
    ours, last_bias = dict(ours), f"{BACKBONE}norm.bias"
    centre = ours.pop("projector.centre")[: len(ours[last_bias])]
    ours |= {last_bias: ours[last_bias] - centre, f"{BACKBONE}pos_embed": ours[f"{BACKBONE}pos_embed"][0]}
    return weight_names(_llama_spec(model)).to_theirs(ours)


def processor(model: Model) -> Any:
    """Return a processor that shows the whole picture as one tile, and resizes it once, as we do."""
    transformers, spec, encoder = quiet_transformers(), model.network.spec, model.network.vision_encoder
    assert spec.chat is not None and encoder is not None
    images = transformers.Idefics3ImageProcessor(
        do_resize=False,
        do_image_splitting=False,
        size={"longest_edge": 4 * spec.architecture.image_size},  # This counts only once a user asks for tiles.
        max_image_size={"longest_edge": spec.architecture.image_size},
        resample=resampling(model.network),
        image_mean=list(encoder.spec.mean),
        image_std=list(encoder.spec.std),
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain_tokenizer(model),
        eos_token=spec.chat.end_of_turn,
        pad_token=spec.chat.end_of_turn,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )
    settings = "".join(
        f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} -%}}\n" for name, text in _chat_texts(model).items()
    )
    stock_processor = transformers.Idefics3Processor(
        images, deepcopy(tokenizer), image_seq_len=encoder.visual_tokens(1), chat_template=settings + _CHAT_TEMPLATE
    )
    # The processor has added SmolVLM's end token to its copy, and an `lm` preset has no embedding for that.
    stock_processor.tokenizer = tokenizer
    return stock_processor


def caption_prompt(processor: Any) -> str:
    """Return the text that asks for the caption of one image."""
    return processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}], add_generation_prompt=True)


def _chat_texts(model: Model) -> dict[str, str]:
    """Return the parts of the chat template that differ between models. With these, vlp can read its export again."""
    return {name: getattr(model.network.spec.chat, name) for name in ("opening", "end_of_turn", "caption_prompt")}


def _llama_spec(model: Model) -> Spec:
    spec = model.network.spec.language_model
    assert isinstance(spec, Spec)
    return spec


def _rope_parameters(spec: Spec) -> dict[str, Any]:
    """Return the settings from which transformers makes our rotary frequencies.

    Plain ones are powers of one base. Any others are written as LongRoPE, which has a free factor for each frequency.
    """
    frequencies = torch.tensor(spec.rotary_frequencies, dtype=torch.float64)
    exponents = torch.arange(len(frequencies)) / len(frequencies)
    base = float(f"{math.pow(frequencies[-1], -1 / exponents[-1]):.5g}")
    factors = base**-exponents / frequencies
    if spec.rotary_scale == 1 and torch.allclose(factors, torch.ones_like(factors), rtol=1e-6):
        return {"rope_type": "default", "rope_theta": base}
    return {
        "rope_type": "longrope",
        "rope_theta": base,
        "short_factor": factors.tolist(),
        "long_factor": factors.tolist(),
        "factor": 1.0,
        "attention_factor": spec.rotary_scale,
        "original_max_position_embeddings": 2 * spec.max_positions,
    }
