"""What the converters need of transformers, which is imported only when one of them runs, since that takes seconds."""

from typing import Any, NamedTuple

from vlp.data.text.tokenizer import Tokenizer
from vlp.errors import UserError
from vlp.models.network import Weights
from vlp.models.spec import LanguageModelSpec


class PretrainedLanguageModel(NamedTuple):
    spec: LanguageModelSpec
    tokenizer: Tokenizer
    weights: Weights  # These have the unified model's names.


def quiet_transformers() -> Any:
    """Import transformers without its progress bars and advice."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def load_tokenizer(name: str) -> Tokenizer:
    try:
        tokenizer = quiet_transformers().AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError):
        tokenizer = None
    # With no files, transformers may also give a tokenizer of nothing but special tokens.
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer; save the tokenizer beside the model")
    return Tokenizer.from_transformers(tokenizer)
