import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from vlp.data.text.tokenizer import SpecialTokens, Tokenizer


def chat_tokenizer():
    """Return a tokenizer like a chat model's: a reply follows a colon, and a normalizer puts a space before it."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    backend.normalizer = normalizers.Prepend(" ")
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<end>", "<image>"])
    return Tokenizer(backend.to_str(), SpecialTokens(start=pieces.index(":"), end=256))


def test_a_vocabulary_with_no_mask_or_unknown_token_may_write_all_of_its_text():
    chat = chat_tokenizer()
    assert chat.unwritable(260) == [257, 258, 259]
    assert chat.decode(chat.encode_known("At 10:30")) == "At 10:30"
