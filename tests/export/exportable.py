"""Tiny random models to export, and the ways to caption with an export that the docs and the cards show."""

import io
import re
import runpy
from contextlib import chdir, redirect_stdout
from unittest.mock import patch

import numpy as np
import torch
import transformers
from helpers import ROOT
from PIL import Image
from safetensors.torch import save_file

import vlp
from vlp.pretrained.store import WEIGHTS, model_files

PAGE = ROOT / "docs" / "export.md"


def python_blocks(markdown):
    return re.findall(r"```python\n(.*?)```", markdown, re.DOTALL)


def shake(module):
    """Move every weight, so that none is zero or one and the captions depend on the image."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.randn(parameter.shape, generator=generator)


def save(model, folder):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: value.contiguous() for name, value in model.network.stored_weights().items()}, folder / WEIGHTS)
    for name, content in model_files(model).items():
        (folder / name).write_bytes(content)
    return folder


def save_git(folder, frames=None, words=None):
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(words or (f"w{number}" for number in range(95)))]
    sizes = {"intermediate_size": 40, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.GitConfig(
        vision_config={"hidden_size": 24, "image_size": 32, "patch_size": 8, **sizes},
        vocab_size=len(words),
        hidden_size=32,
        max_position_embeddings=13,
        num_image_with_embedding=frames,
        bos_token_id=2,
        eos_token_id=3,
        **sizes,
    )
    git = transformers.GitForCausalLM(config)
    shake(git)
    git.save_pretrained(folder)
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": 36}, crop_size=32, image_mean=[0.4, 0.5, 0.6])
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    transformers.GitProcessor(pixels, tokenizer).save_pretrained(folder)
    return folder


def photographs(folder, count=4):
    """Write smooth pictures of several shapes and colours, and return their paths."""
    random, paths = np.random.default_rng(0), []
    for number in range(count):
        pixels = random.integers(128, size=(3, 3, 3)) + 127 * random.integers(2, size=3)
        picture = Image.fromarray(pixels.astype(np.uint8)).resize((70 + 17 * number, 95), Image.Resampling.BICUBIC)
        paths.append(folder / f"{number}.png")
        picture.save(paths[-1])
    return paths


def our_captions(folder, images, **options):
    """Return the model's own captions, which must depend on the image if they are to test anything."""
    captions = [caption.text for caption in vlp.load(folder, "cpu").caption(images, **options)]
    assert len(set(captions)) > 1
    return captions


def onnx_example_caption(export, image):
    with patch("sys.argv", ["caption.py", str(export), str(image)]), redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(export / "caption.py"))
    return printed.getvalue().removesuffix("\n")


def card_example_caption(export, image):
    """Run the usage example of an export's card, beside the export."""
    (code,) = python_blocks((export / "README.md").read_text())
    with chdir(export.parent), redirect_stdout(io.StringIO()) as printed:
        exec(code.replace("photo.jpg", str(image)), {})
    return printed.getvalue().removesuffix("\n")
