"""DistilBERT checkpoints, which are BERT with other names and with no segments."""

from typing import Any

import torch

from vlp.errors import UserError
from vlp.models.convert.bert import SEGMENTS, load_masked_model
from vlp.models.convert.hub import PretrainedLanguageModel, load_tokenizer
from vlp.models.convert.names import Stacked, WeightNames
from vlp.models.spec import LanguageModelSpec

MODEL_TYPES = ("distilbert",)
_OURS, _THEIRS = "language_model.blocks.#", "distilbert.transformer.layer.#"
NAMES = WeightNames(
    {
        "language_model.token_embedding": "distilbert.embeddings.word_embeddings",
        "language_model.position_embedding": "distilbert.embeddings.position_embeddings",
        "language_model.embedding_norm": "distilbert.embeddings.LayerNorm",
        f"{_OURS}.qkv": Stacked(tuple(f"{_THEIRS}.attention.{name}_lin" for name in "qkv")),
        f"{_OURS}.attention_output": f"{_THEIRS}.attention.out_lin",
        f"{_OURS}.attention_norm": f"{_THEIRS}.sa_layer_norm",
        f"{_OURS}.mlp.up": f"{_THEIRS}.ffn.lin1",
        f"{_OURS}.mlp.down": f"{_THEIRS}.ffn.lin2",
        f"{_OURS}.mlp_norm": f"{_THEIRS}.output_layer_norm",
        "lm_head.transform.0": "vocab_transform",
        "lm_head.transform.2": "vocab_layer_norm",
        "lm_head.bias": "vocab_projector.bias",
    }
)


def load_language_model(name: str, config: Any) -> PretrainedLanguageModel:
    if config.activation != "gelu":
        raise UserError(f"{name} departs from BERT in its activation, which vlp's BERT cannot do")
    spec = LanguageModelSpec(
        vocabulary_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        width=config.dim,
        depth=config.n_layers,
        heads=config.n_heads,
        mlp_width=config.hidden_dim,
    )
    weights = load_masked_model(name, NAMES) | {SEGMENTS: torch.zeros(2, config.dim)}
    return PretrainedLanguageModel(spec, load_tokenizer(name), weights)
