"""RoBERTa and XLM-R checkpoints, which are BERT with other names and with positions that begin after the padding's."""

from dataclasses import replace
from typing import Any

from vlp.models.convert.bert import language_model_spec, load_masked_model, transformer_names
from vlp.models.convert.hub import PretrainedLanguageModel, load_tokenizer
from vlp.models.convert.names import WeightNames

MODEL_TYPES = ("roberta", "xlm-roberta")
NAMES = WeightNames(
    {
        **transformer_names("roberta"),
        "lm_head.transform.0": "lm_head.dense",
        "lm_head.transform.2": "lm_head.layer_norm",
    }
)
_POSITIONS = "language_model.position_embedding.weight"


def load_language_model(name: str, config: Any) -> PretrainedLanguageModel:
    weights, first = load_masked_model(name, NAMES), config.pad_token_id + 1
    weights[_POSITIONS] = weights[_POSITIONS][first:]
    spec = replace(language_model_spec(config, name), max_positions=config.max_position_embeddings - first)
    return PretrainedLanguageModel(spec, load_tokenizer(name), weights)
