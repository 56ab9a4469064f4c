"""A model's tokenizer, for programs that have only the tokenizers library."""

import json

import tokenizers

from vlp.data.text.chat import published_tokenizer
from vlp.data.text.tokenizer import Tokenizer
from vlp.pretrained import Model


def is_wordpiece(tokenizer: Tokenizer) -> bool:
    """Say whether this is a vocabulary of BERT's kind, which has no spaces and marks the pieces inside a word."""
    model = json.loads(tokenizer.serialized)["model"]
    return model["type"] == "WordPiece" and bool(model["continuing_subword_prefix"])


def plain_tokenizer(model: Model) -> tokenizers.Tokenizer:
    """Return a tokenizer that gives a prompt the same tokens as ours does, and adds, pads and cuts nothing."""
    serialized = model.tokenizer.serialized
    backend = tokenizers.Tokenizer.from_str(published_tokenizer(serialized) if model.network.spec.chat else serialized)
    backend.no_padding()
    backend.no_truncation()
    backend.post_processor = tokenizers.processors.Sequence([])
    if is_wordpiece(model.tokenizer):
        backend.decoder = tokenizers.decoders.WordPiece(cleanup=False)
    return backend
