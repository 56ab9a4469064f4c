"""Scoring captions by CLIPScore and RefCLIPScore (Hessel et al. 2021), with OpenAI's ViT-B/32."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from vlp.data.media.images import open_image, refuse_a_strip
from vlp.errors import BadSample, UserError
from vlp.extras import require
from vlp.kernels import use_fast_kernels
from vlp.metrics.captions import Id

_PROMPT = "A photo depicts "
_BATCH_SIZE = 64
_RESCALING = 2.5  # The paper stretches CLIP's cosines by this much, so that they run from about 0 to 1.
_MODEL_NAME = "ViT-B-32-quickgelu"

Item = TypeVar("Item")


@torch.no_grad()
def clip_scores(
    predictions: Mapping[Id, str], references: Mapping[Id, Sequence[str]], files: Mapping[Id, Path]
) -> dict[str, dict[Id, float]]:
    """Return both scores × 100, by metric and then by image. Each distinct image and text is embedded once."""
    clip = _Clip()
    images = clip.embed_images({files[id_] for id_ in predictions})
    texts = clip.embed_texts({text for id_ in predictions for text in (predictions[id_], *references[id_])})
    scores: dict[str, dict[Id, float]] = {"CLIPScore": {}, "RefCLIPScore": {}}
    for id_, caption in predictions.items():
        to_image = _RESCALING * max(0.0, float(texts[caption] @ images[files[id_]]))
        to_references = max(0.0, *(float(texts[caption] @ texts[reference]) for reference in references[id_]))
        harmonic_mean = 2 * to_image * to_references / max(1e-12, to_image + to_references)
        scores["CLIPScore"][id_] = 100 * to_image
        scores["RefCLIPScore"][id_] = 100 * harmonic_mean
    return scores


class _Clip:
    """CLIP from open_clip. Its embeddings are unit vectors on the CPU."""

    def __init__(self) -> None:
        require("open_clip", "CLIPScore", extra="metrics")
        import open_clip

        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            model, _, transform = open_clip.create_model_and_transforms(_MODEL_NAME, "openai", device=self._device)
        except (RuntimeError, OSError) as error:
            raise UserError(f"cannot load CLIP from the Hugging Face hub: {error}") from None
        use_fast_kernels(model)
        self._model, self._transform = model.eval(), transform
        self._tokenize = open_clip.get_tokenizer(_MODEL_NAME)

    def embed_images(self, files: Iterable[Path]) -> dict[Path, Tensor]:
        return _embedded_in_batches(sorted(files), self._encode_images, "images")

    def embed_texts(self, texts: Iterable[str]) -> dict[str, Tensor]:
        by_length = sorted(texts, key=lambda text: (len(text), text))  # Texts of like length need little padding.
        return _embedded_in_batches(by_length, self._encode_texts, "texts")

    def _encode_images(self, files: list[Path]) -> Tensor:
        pixels = torch.stack([self._pixels(file) for file in files])
        return self._model.encode_image(pixels.to(self._device), normalize=True)

    def _encode_texts(self, texts: list[str]) -> Tensor:
        """Do what `encode_text` does, without the padding to 77 tokens. The encoder is causal, so nothing changes."""
        model, tokens = self._model, self._tokenize([_PROMPT + text for text in texts])
        ends = tokens.argmax(dim=1)  # The end token has the highest id.
        length = int(ends.max()) + 1
        hidden = model.token_embedding(tokens[:, :length].to(self._device)) + model.positional_embedding[:length]
        hidden = model.ln_final(model.transformer(hidden, attn_mask=model.attn_mask[:length, :length]))
        return torch.nn.functional.normalize(hidden[torch.arange(len(texts)), ends] @ model.text_projection)

    def _pixels(self, file: Path) -> Tensor:
        try:
            image = open_image(file)
            refuse_a_strip(*image.size)
        except BadSample as fault:
            raise UserError(f"{file}: {fault}") from None
        return self._transform(image)


def _embedded_in_batches(items: list[Item], encode: Callable[[list[Item]], Tensor], label: str) -> dict[Item, Tensor]:
    embeddings: dict[Item, Tensor] = {}
    for first in tqdm(range(0, len(items), _BATCH_SIZE), label, disable=None, leave=False):
        batch = items[first : first + _BATCH_SIZE]
        embeddings.update(zip(batch, encode(batch).cpu(), strict=True))
    return embeddings
