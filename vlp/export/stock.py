"""Writing a model as stock transformers classes, which load with no remote code."""

from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vlp.data.media.tensors import Pixels
from vlp.errors import UserError, some
from vlp.export import git, idefics3
from vlp.export.check import Reference, never_written, noise, reference, require_agreement
from vlp.models.convert.hub import quiet_transformers
from vlp.models.unified import UnifiedModel
from vlp.pretrained import Model


def write(model: Model, folder: Path) -> None:
    """Write the model, its processor and its search settings, and check them as transformers loads them."""
    if not isinstance(model.network, UnifiedModel):
        raise UserError(f"transformers has no class for the baseline {model.network.spec.architecture.decoder}")
    family = idefics3 if model.network.spec.chat else git
    if obstacles := list(family.obstacles(model)):
        raise _cannot_hold(family, ", ".join(obstacles))
    stock_model = _stock_model(model, family)
    stock_model.generation_config = _generation_config(model)
    stock_model.save_pretrained(folder)
    family.processor(model).save_pretrained(folder)

    image = noise(model)
    assert isinstance(image, Pixels)
    expected = reference(model, image)
    require_agreement(model, expected, _run(folder, family, image, expected), "transformers")


def _cannot_hold(family: ModuleType, parts: str) -> UserError:
    return UserError(
        f"transformers' {family.CLASS_NAME} cannot hold these parts of the model: {parts}; use --format onnx"
    )


def _stock_model(model: Model, family: ModuleType) -> Any:
    """Return the family's transformers model with exactly our weights. Heads and the token limit are not among them."""
    left_out = ("heads.", "lm_head.allowed_tokens")
    ours = {name: value for name, value in model.network.state_dict().items() if not name.startswith(left_out)}
    config, weights = family.config(model), family.weights(model, ours)
    with torch.device("meta"):
        stock_model = getattr(quiet_transformers(), family.CLASS_NAME)(config)
    shapes = {name: value.shape for name, value in stock_model.state_dict().items()}
    if misfits := [name for name, value in weights.items() if shapes.get(name) != value.shape]:
        raise _cannot_hold(family, some(misfits))
    if missing := sorted(shapes.keys() - weights.keys()):
        raise UserError(
            f"transformers' {family.CLASS_NAME} needs {some(missing)}, which this model lacks; use --format onnx"
        )
    stock_model.load_state_dict(weights, assign=True)
    stock_model.tie_weights()
    return stock_model


def _generation_config(model: Model) -> Any:
    """Return the model's default search, in the words of transformers."""
    decoding, end = model.decoding, model.tokenizer.specials.end
    if decoding.sample:
        search = {
            "do_sample": True,
            "temperature": decoding.temperature,
            "top_k": decoding.top_k,
            "top_p": decoding.top_p,
        }
    elif decoding.beam_size > 1:
        search = {"num_beams": decoding.beam_size, "length_penalty": decoding.length_penalty}
    else:
        search = {}
    return quiet_transformers().GenerationConfig(
        eos_token_id=end,
        pad_token_id=end,
        max_new_tokens=decoding.max_length,
        min_new_tokens=decoding.min_length,
        no_repeat_ngram_size=decoding.no_repeat_ngram,
        suppress_tokens=never_written(model),
        **search,
    )


@torch.no_grad()
def _run(folder: Path, family: ModuleType, image: Pixels, expected: Reference) -> Tensor:
    """Return the written model's logits after the prompt and after each expected token."""
    transformers = quiet_transformers()
    stock_model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    picture = Image.fromarray(image.values[0, 0].numpy())
    # The picture has the model's size already, and our reference saw all of it.
    inputs = processor(images=[picture], text=family.caption_prompt(processor), do_resize=False, return_tensors="pt")
    tokens = torch.cat([inputs["input_ids"], torch.tensor([expected.tokens])], dim=1)
    logits = stock_model(input_ids=tokens, pixel_values=inputs["pixel_values"]).logits
    return logits[0, -len(expected.log_probs) :]
