"""`transformers`' GIT-base with random weights, and vlp's model on the very same ones. Nothing is downloaded."""

import tempfile
from dataclasses import replace

import torch
import transformers
from measure import DEVICE

import vlp
from vlp.kernels import use_fast_kernels
from vlp.models.build import adapt_network
from vlp.pretrained import Model

START, END = 101, 102
DROPOUT = 0.1

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def bert_sized_tokenizer() -> transformers.BertTokenizer:
    specials = {0: "[PAD]", 100: "[UNK]", START: "[CLS]", END: "[SEP]", 103: "[MASK]", 104: "?"}
    return transformers.BertTokenizer(vocab={specials.get(number, f"w{number}"): number for number in range(30522)})


def git_and_ours(depth: int = 6, frames: int | None = None) -> tuple[transformers.GitForCausalLM, Model]:
    """Return both models. In training they have the same dropout on hidden states, and none on attention weights."""
    torch.manual_seed(0)
    config = transformers.GitConfig(
        num_hidden_layers=depth,
        num_image_with_embedding=frames,
        hidden_dropout_prob=DROPOUT,
        attention_probs_dropout_prob=0,
    )
    if frames:  # When it generates, transformers 5.17 counts the frames' tokens among the text's positions.
        config.max_position_embeddings = 2048
    git = transformers.GitForCausalLM(config)
    with tempfile.TemporaryDirectory() as folder:
        git.save_pretrained(folder)
        transformers.GitProcessor(transformers.CLIPImageProcessor(), bert_sized_tokenizer()).save_pretrained(folder)
        model = vlp.load(folder, DEVICE)  # This applies the fast kernels.
    model.network.set_dropout(DROPOUT)
    return git.to(DEVICE).eval(), model


def changed(model: Model, **settings: int) -> Model:
    """Return the same weights under other settings. A network is adapted on the CPU, so it goes there and back."""
    network = adapt_network(model.network.cpu(), replace(model.network.spec.architecture, **settings))
    network.set_dropout(DROPOUT)
    use_fast_kernels(network)
    model.network.to(DEVICE)
    return replace(model, network=network.to(DEVICE).eval())


def pixels(count: int, frames: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
    """Return random images as bytes for vlp, and as floats for the peer, whose loader would have made them so."""
    raw = torch.randint(256, (count, frames, 224, 224, 3), dtype=torch.uint8, device=DEVICE)
    return raw, (raw.permute(0, 1, 4, 2, 3) / 64 - 2).squeeze(1).contiguous()
