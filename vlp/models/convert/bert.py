"""BERT checkpoints, as the starting point of a new model."""

from typing import Any

import torch

from vlp.errors import UserError
from vlp.models.convert.hub import PretrainedLanguageModel, load_tokenizer, quiet_transformers
from vlp.models.convert.names import Stacked, WeightNames
from vlp.models.spec import LanguageModelSpec, Weights

MODEL_TYPES = ("bert",)
SEGMENTS = "language_model.segment_embedding.weight"
_TIED = (
    *(f"{head}.decoder.{kind}" for head in ("cls.predictions", "lm_head") for kind in ("weight", "bias")),
    "vocab_projector.weight",
)


def transformer_names(root: str) -> dict[str, str | Stacked]:
    """Return the names of BERT's embeddings and blocks, in a published model that keeps them under `root`."""
    ours, theirs = "language_model.blocks.#", f"{root}.encoder.layer.#"
    return {
        "language_model.token_embedding": f"{root}.embeddings.word_embeddings",
        "language_model.position_embedding": f"{root}.embeddings.position_embeddings",
        "language_model.segment_embedding": f"{root}.embeddings.token_type_embeddings",
        "language_model.embedding_norm": f"{root}.embeddings.LayerNorm",
        f"{ours}.qkv": Stacked(tuple(f"{theirs}.attention.self.{name}" for name in ("query", "key", "value"))),
        f"{ours}.attention_output": f"{theirs}.attention.output.dense",
        f"{ours}.attention_norm": f"{theirs}.attention.output.LayerNorm",
        f"{ours}.mlp.up": f"{theirs}.intermediate.dense",
        f"{ours}.mlp.down": f"{theirs}.output.dense",
        f"{ours}.mlp_norm": f"{theirs}.output.LayerNorm",
    }


NAMES = WeightNames(
    {
        **transformer_names("bert"),
        "lm_head.transform.0": "cls.predictions.transform.dense",
        "lm_head.transform.2": "cls.predictions.transform.LayerNorm",
        "lm_head.bias": "cls.predictions.bias",
    }
)


def load_language_model(name: str, config: Any) -> PretrainedLanguageModel:
    return PretrainedLanguageModel(
        language_model_spec(config, name), load_tokenizer(name), load_masked_model(name, NAMES)
    )


def load_masked_model(name: str, names: WeightNames) -> Weights:
    """Return the weights of BERT or a relative, with its masked language modelling head if the checkpoint has one."""
    model, report = quiet_transformers().AutoModelForMaskedLM.from_pretrained(
        name, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    absent = {*_TIED, *report["missing_keys"]}
    weights = names.to_ours({key: value for key, value in model.state_dict().items() if key not in absent})
    # Causal and bidirectional text both begin as BERT's first segment, the one that it was mostly trained on.
    if SEGMENTS in weights:
        weights[SEGMENTS] = weights[SEGMENTS][:1].repeat(2, 1)
    return weights


def language_model_spec(config: Any, name: str) -> LanguageModelSpec:
    """Read the sizes from a transformers config that is laid out as BERT's."""
    if config.hidden_act != "gelu" or getattr(config, "position_embedding_type", "absolute") != "absolute":
        raise UserError(f"{name} departs from BERT in its activation or its positions, which vlp's BERT cannot do")
    return LanguageModelSpec(
        vocabulary_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=config.num_attention_heads,
        mlp_width=config.intermediate_size,
        norm_eps=config.layer_norm_eps,
    )
