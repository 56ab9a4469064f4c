"""Who may see whom. True means visible.

The image sees only itself. Every word sees its image and the words of its own sentence: all of them in a bidirectional
sentence, and those up to itself otherwise. That is the only difference between encoder and decoder.
"""

import torch
from torch import Tensor

from vlp.data.batch import PackedText


def image_mask(valid: Tensor | None) -> Tensor | None:
    """[images, 1, 1, parts], or None where nothing is padding, which lets the flash kernel run."""
    return None if valid is None else valid[:, None, None, :]


def text_mask(text: PackedText, parts: int, valid: Tensor | None) -> Tensor:
    """[images, 1, length, parts + length]"""
    place = torch.arange(text.rows.shape[1], device=text.rows.device)
    same_sentence = text.sequence_ids[:, :, None] == text.sequence_ids[:, None, :]
    looks_ahead = text.bidirectional[text.rows].bool()[:, :, None]
    return after_image(same_sentence & (looks_ahead | (place[None, :] <= place[:, None])), parts, valid)


def after_image(words: Tensor, parts: int, valid: Tensor | None) -> Tensor:
    """Put the image before the [images, queries, words] that each query sees."""
    images, queries, _ = words.shape
    image = words.new_ones(images, parts) if valid is None else valid
    return torch.cat([image[:, None, :].expand(images, queries, parts), words], dim=2)[:, None]
