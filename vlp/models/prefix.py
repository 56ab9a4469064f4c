"""The prefix: what a language model is given of each image."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vlp.data.media.tensors import VisualFeatures
from vlp.data.text.chat import ChatSpec
from vlp.data.text.sequences import TEMPLATE_PADDING, VISUAL_SLOT


class Prefix(NamedTuple):
    tokens: Tensor  # [images, prefix length, width]: the visual tokens, with a chat model's text around them
    summary: Tensor  # [images, width], which is added to every text token
    valid: Tensor | None  # bool [images, prefix length], or None where nothing is padding
    visual_tokens: Tensor  # [images, visual tokens, width]

    @property
    def positions(self) -> Tensor:
        """Return each token's position, [images, prefix length]. Padding takes none up."""
        if self.valid is None:
            return torch.arange(self.tokens.shape[1], device=self.tokens.device).expand(len(self.tokens), -1)
        return self.valid.cumsum(dim=1) - 1

    @property
    def lengths(self) -> Tensor:
        """Return each image's number of tokens, without padding."""
        images, length, _ = self.tokens.shape
        return torch.full((images,), length, device=self.tokens.device) if self.valid is None else self.valid.sum(dim=1)


def in_chat_template(prefix: Prefix, visual: VisualFeatures, chat: ChatSpec, token_embedding: nn.Module) -> Prefix:
    """Put the template's text around the visual tokens, and the shared prompt after them."""
    images, length, width = prefix.visual_tokens.shape
    device = prefix.tokens.device
    template, valid = visual.template, None
    if template is None:  # The visual tokens are those of one whole picture.
        tokens = (*chat.before_image, *[VISUAL_SLOT] * length, *chat.after_image)
        template = _on_device(tokens, device).expand(images, -1)
    instruction = visual.instruction
    if instruction is None:
        instruction = _on_device(chat.caption_instruction, device)
    template = torch.cat([template, instruction.expand(images, -1)], dim=1)

    is_slot = template == VISUAL_SLOT
    slot_numbers = (is_slot.cumsum(dim=1) - 1).clamp(min=0)
    in_slots = prefix.visual_tokens.gather(1, slot_numbers[..., None].expand(-1, -1, width))
    embedded = torch.where(is_slot[..., None], in_slots, token_embedding(template.clamp(min=0)).to(in_slots.dtype))
    if visual.template is not None or visual.valid is not None:
        valid = torch.where(is_slot, visual.shown.gather(1, slot_numbers), template != TEMPLATE_PADDING)
    return prefix._replace(tokens=embedded, valid=valid)


@cache
def _on_device(tokens: Sequence[int], device: torch.device) -> Tensor:
    """Return [1, tokens], made once for each device, since a copy from the host would stall a GPU."""
    return torch.tensor([tokens], dtype=torch.long, device=device)
