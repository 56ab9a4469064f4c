"""Checkpoints of the Llama family, as the starting point of a new model: Llama, SmolLM2, Mistral, Qwen2 and Qwen3."""

from dataclasses import replace
from typing import Any

import torch

from vlp.data.text.chat import ChatSpec, chat_tokenizer
from vlp.errors import UserError
from vlp.models.convert.hub import PretrainedLanguageModel, load_published_tokenizer, load_published_weights
from vlp.models.convert.names import Stacked, WeightNames
from vlp.models.language.llama import Spec
from vlp.models.spec import Weights

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_TOKEN_ROWS = ("language_model.token_embedding.weight", "lm_head.weight")


def transformer_names(root: str, spec: Spec) -> dict[str, str | Stacked]:
    """Return the names of the language model, in a published model that keeps it under `root`."""
    ours, theirs = "language_model.blocks.#", f"{root}.layers.#"
    qkv = tuple(f"{theirs}.self_attn.{name}_proj" for name in "qkv")
    return {
        "language_model.token_embedding": f"{root}.embed_tokens",
        f"{ours}.attention_norm": f"{theirs}.input_layernorm",
        f"{ours}.qkv": Stacked(qkv, shares=(spec.heads, spec.kv_heads, spec.kv_heads)),
        f"{ours}.query_norm": f"{theirs}.self_attn.q_norm",
        f"{ours}.key_norm": f"{theirs}.self_attn.k_norm",
        f"{ours}.attention_output": f"{theirs}.self_attn.o_proj",
        f"{ours}.mlp_norm": f"{theirs}.post_attention_layernorm",
        f"{ours}.mlp.gate_and_up": Stacked((f"{theirs}.mlp.gate_proj", f"{theirs}.mlp.up_proj")),
        f"{ours}.mlp.down": f"{theirs}.mlp.down_proj",
        "language_model.norm": f"{root}.norm",
    }


def load_language_model(name: str, config: Any) -> PretrainedLanguageModel:
    """Load a causal language model, and give its vocabulary the chat template's tokens."""
    spec = language_model_spec(config, name)
    weights = WeightNames(transformer_names("model", spec)).to_ours(load_published_weights(name))
    if spec.tied_head:
        weights.pop("lm_head.weight", None)
    published = load_published_tokenizer(name)
    if not published.eos_token:
        raise UserError(f"{name}'s tokenizer has no end-of-sequence token, which a caption must end with")
    chat = ChatSpec(opening=published.bos_token or "", end_of_turn=published.eos_token)
    tokenizer, chat = chat_tokenizer(published.backend_tokenizer.to_str(), chat)
    if (new_tokens := len(tokenizer) - spec.vocabulary_size) > 0:
        spec, weights = replace(spec, vocabulary_size=len(tokenizer)), _with_new_tokens(weights, new_tokens)
    return PretrainedLanguageModel(spec, tokenizer, weights, chat)


def language_model_spec(config: Any, name: str) -> Spec:
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    if config.hidden_act != "silu" or getattr(config, "mlp_bias", False) or getattr(config, "attention_bias", False):
        raise UserError(f"{name} departs from Llama in its activation or its biases, which vlp's Llama cannot do")
    rotary = LlamaRotaryEmbedding(config)  # It knows every published way of scaling the frequencies.
    # Half of the positions are left for the prefix, so that no sequence outgrows a sliding window.
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    return Spec(
        vocabulary_size=config.vocab_size,
        max_positions=min(window, config.max_position_embeddings) // 2,
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        mlp_width=config.intermediate_size,
        norm_eps=config.rms_norm_eps,
        tied_head=bool(getattr(config, "tie_word_embeddings", False)),
        rotary_frequencies=rotary.inv_freq.tolist(),
        rotary_scale=float(rotary.attention_scaling),
        qkv_bias=config.model_type == "qwen2",
        qk_norm=config.model_type == "qwen3",
    )


def _with_new_tokens(weights: Weights, count: int) -> Weights:
    """Add rows for new tokens. Each starts near the mean of the others, so it disturbs no prediction."""
    grown = {}
    for name in weights.keys() & set(_TOKEN_ROWS):
        rows = weights[name]
        noise = torch.randn(count, rows.shape[1], generator=torch.Generator().manual_seed(0))
        grown[name] = torch.cat([rows, rows.mean(dim=0) + 0.1 * rows.std(dim=0) * noise])
    return weights | grown
