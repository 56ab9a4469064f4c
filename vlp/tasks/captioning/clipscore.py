"""CLIPScore and RefCLIPScore (Hessel et al. 2021), on OpenAI's ViT-B/32."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from vlp.data.media.images import open_image, refuse_a_strip
from vlp.errors import BadSample, UserError
from vlp.extras import require
from vlp.kernels import use_fast_kernels
from vlp.metrics.captions import Id

_PROMPT = "A photo depicts "
_BATCH = 64


@torch.no_grad()
def clip_scores(
    predictions: Mapping[Id, str], references: Mapping[Id, Sequence[str]], files: Mapping[Id, Path]
) -> dict[str, dict[Id, float]]:
    """Each caption's two scores × 100. An image or a text that comes again is embedded once."""
    clip = _Clip()
    images = clip.images(list({files[id_] for id_ in predictions}))
    texts = clip.texts(list({text for id_ in predictions for text in (predictions[id_], *references[id_])}))
    scores: dict[str, dict[Id, float]] = {"CLIPScore": {}, "RefCLIPScore": {}}
    for id_, caption in predictions.items():
        to_image = 2.5 * max(0.0, float(texts[caption] @ images[files[id_]]))
        to_references = max(0.0, *(float(texts[caption] @ texts[reference]) for reference in references[id_]))
        scores["CLIPScore"][id_] = 100 * to_image
        scores["RefCLIPScore"][id_] = 200 * to_image * to_references / max(1e-12, to_image + to_references)
    return scores


class _Clip:
    def __init__(self) -> None:
        require("open_clip", "CLIPScore", extra="metrics")
        import open_clip

        name, self._device = "ViT-B-32-quickgelu", "cuda" if torch.cuda.is_available() else "cpu"
        try:
            model, _, self._prepare = open_clip.create_model_and_transforms(name, "openai", device=self._device)
        except (RuntimeError, OSError) as error:
            raise UserError(f"cannot load CLIP from the Hugging Face hub: {error}") from None
        use_fast_kernels(model)
        self._model, self._tokenize = model.eval(), open_clip.get_tokenizer(name)

    def images(self, files: list[Path]) -> dict[Path, Tensor]:
        embedded: dict[Path, Tensor] = {}
        files = sorted(files)
        for first in tqdm(range(0, len(files), _BATCH), "images", disable=None, leave=False):
            pixels = torch.stack([self._pixels(file) for file in files[first : first + _BATCH]]).to(self._device)
            embedded.update(zip(files[first:], self._model.encode_image(pixels, normalize=True).cpu(), strict=False))
        return embedded

    def texts(self, texts: list[str]) -> dict[str, Tensor]:
        embedded: dict[str, Tensor] = {}
        texts = sorted(texts, key=lambda text: (len(text), text))
        for first in tqdm(range(0, len(texts), _BATCH), "texts", disable=None, leave=False):
            batch = texts[first : first + _BATCH]
            embedded.update(zip(batch, self._encode(self._tokenize([_PROMPT + one for one in batch])), strict=True))
        return embedded

    def _encode(self, tokens: Tensor) -> Tensor:
        """No token sees a later one, so the padding to 77, which is four fifths of the work, can be cut off."""
        model, length = self._model, int(tokens.argmax(dim=1).max()) + 1
        tokens = tokens[:, :length].to(self._device)
        hidden = model.token_embedding(tokens) + model.positional_embedding[:length]
        hidden = model.ln_final(model.transformer(hidden, attn_mask=model.attn_mask[:length, :length]))
        ends = hidden[torch.arange(len(tokens)), tokens.argmax(dim=1)]
        return torch.nn.functional.normalize(ends @ model.text_projection).cpu()

    def _pixels(self, file: Path) -> Tensor:
        try:
            refuse_a_strip(*(image := open_image(file)).size)
        except BadSample as fault:
            raise UserError(f"{file}: {fault}") from None
        return self._prepare(image)
