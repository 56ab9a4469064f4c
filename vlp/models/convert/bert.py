"""BERT's weights under our names."""

import re
from typing import Any

import torch
from torch import Tensor

from vlp.data.text.tokenizer import Tokenizer
from vlp.errors import UserError
from vlp.models.config import StackShape

Weights = dict[str, Tensor]

_LAYER = {
    "attention.self.qkv": "qkv",
    "attention.output.dense": "out",
    "attention.output.LayerNorm": "attention_norm",
    "intermediate.dense": "up",
    "output.dense": "down",
    "output.LayerNorm": "output_norm",
}
_EMBEDDINGS = {
    "word_embeddings": "words",
    "position_embeddings": "positions",
    "token_type_embeddings": "segments",
    "LayerNorm": "embedding_norm",
}
STACK_NAMES = {rf"embeddings\.{theirs}": f"stack.{ours}" for theirs, ours in _EMBEDDINGS.items()} | {
    rf"encoder\.layer\.(\d+)\.{theirs}": rf"stack.layers.\1.{ours}" for theirs, ours in _LAYER.items()
}
_HEAD_NAMES = {
    r"cls\.predictions\.transform\.dense": "head.transform.0",
    r"cls\.predictions\.transform\.LayerNorm": "head.transform.2",
    r"cls\.predictions(?=\.bias)": "head",
}


def load_bert(name: str) -> tuple[StackShape, Tokenizer, Weights]:
    """The weights include the masked-word head's, if the checkpoint has one."""
    import transformers  # takes seconds, and only a new model needs it

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        if (kind := transformers.AutoConfig.from_pretrained(name).model_type) != "bert":
            raise UserError(f"--model.bert: {name} is a {kind} model, not a BERT")
        bert, report = transformers.BertForMaskedLM.from_pretrained(
            name, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
    except (OSError, ValueError) as error:
        raise UserError(f"--model.bert: cannot load {name}: {str(error).splitlines()[0]}") from None
    theirs = {key: value for key, value in bert.state_dict().items() if key not in report["missing_keys"]}
    ours = renamed({key.removeprefix("bert."): value for key, value in theirs.items()}, STACK_NAMES | _HEAD_NAMES)
    ours = {key: value for key, value in ours.items() if not key.startswith("cls.")}  # the tied decoder
    # Both modes begin as BERT's first segment, the one that it was mostly trained on.
    ours["stack.segments.weight"] = ours["stack.segments.weight"][:1].repeat(2, 1)
    return stack_shape(bert.config.to_dict(), name), load_tokenizer(name), ours


def load_tokenizer(name: str) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError):
        tokenizer = None
    # With no files, transformers may also give a tokenizer of nothing but special tokens.
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer; save the tokenizer beside the model")
    return Tokenizer.from_transformers(tokenizer)


def stack_shape(config: dict[str, Any], name: str) -> StackShape:
    if config["hidden_act"] != "gelu" or config.get("position_embedding_type", "absolute") != "absolute":
        raise UserError(f"{name} departs from BERT in its activation or its positions, which the stack cannot do")
    return StackShape(
        vocabulary=config["vocab_size"],
        positions=config["max_position_embeddings"],
        width=config["hidden_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        inner_width=config["intermediate_size"],
        norm_eps=config["layer_norm_eps"],
    )


def renamed(weights: Weights, names: dict[str, str]) -> Weights:
    """Join each layer's query, key and value, then replace the start of each key by the first pattern that fits."""
    weights = dict(weights)
    for parts in (("query", "key", "value"), ("q_proj", "k_proj", "v_proj")):
        for key in [key for key in weights if f".{parts[0]}." in key]:
            pieces = [weights.pop(key.replace(parts[0], part)) for part in parts]
            weights[key.replace(parts[0], "qkv")] = torch.cat(pieces)

    def rename(key: str) -> str:
        return next((re.sub(old, new, key, count=1) for old, new in names.items() if re.match(old, key)), key)

    return {rename(key): value for key, value in weights.items()}
