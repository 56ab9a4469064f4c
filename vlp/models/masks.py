"""Which token may attend to which, and where each one stands. In a mask, True means visible.

The prefix attends only to itself. A text token attends to its image's prefix and to its own sequence: to all of it if
the sequence is bidirectional, and to the tokens up to itself if it is causal. The mask is the only difference between
the encoder and the decoder. Under a causal language model the prefix is causal too.

                 keys:  prefix   causal   bidirectional
    prefix              # # #    . . .    . . .
    causal caption      # # #    # . .    . . .
                        # # #    # # .    . . .
                        # # #    # # #    . . .
    bidirectional one   # # #    . . .    # # #
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vlp.data.batch import PackedText
from vlp.models.prefix import Prefix


class AttentionLayout(NamedTuple):
    """The positions and masks of one forward pass.

    A block takes one flat list of tokens: every image's prefix, and then all the text with no padding between its
    sequences. Linear layers work on that list. Only attention needs a row for each image, and `split` makes those rows.
    """

    positions: Tensor  # [tokens]; each sequence's positions go on from the end of its image's prefix
    text_mask: Tensor  # [images, 1, row length, keys]
    prefix_length: int = 0
    prefix_mask: Tensor | None = None  # With no padding there is no mask, which lets the flash kernel run.
    text: PackedText | None = None  # A decoding step has none, since its tokens are in rows already.
    prefix_outputs: bool = True  # The last block skips the prefix's outputs, which nothing reads.

    @property
    def images(self) -> int:
        return len(self.text_mask)

    def split(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Split [tokens, heads, head width] into the prefix and the text, each [images, heads, length, head width]."""
        prefix_tokens = self.images * self.prefix_length
        prefix, text = tokens.split([prefix_tokens, len(tokens) - prefix_tokens])
        prefix_rows = prefix.unflatten(0, (self.images, self.prefix_length))
        text_rows = text.unflatten(0, (self.images, -1)) if self.text is None else self.text.in_rows(text)
        return prefix_rows.transpose(1, 2), text_rows.transpose(1, 2)

    def pack(self, text_rows: Tensor) -> Tensor:
        """Turn [images, row length, width] back into [text tokens, width]."""
        tokens = text_rows.flatten(0, 1)
        return tokens if self.text is None else tokens.index_select(0, self.text.places)

    def outputs(self, hidden: Tensor) -> Tensor:
        """Return the rows of [tokens, width] for which attention gives an output, for the residual connection."""
        return hidden if self.prefix_outputs else hidden[self.images * self.prefix_length :]


def prefix_and_text_layout(prefix: Prefix, text: PackedText, causal_prefix: bool = False) -> AttentionLayout:
    """Lay out a pass over whole sequences, as in training and in a prefill."""
    prefix_length, prefix_mask = prefix.tokens.shape[1], padding_mask(prefix.valid)
    if causal_prefix:
        causal = torch.ones(prefix_length, prefix_length, dtype=torch.bool, device=prefix.tokens.device).tril()
        prefix_mask = causal[None, None] if prefix_mask is None else prefix_mask & causal
    text_positions = text.positions + prefix.lengths[text.image_of_tokens]
    return AttentionLayout(
        positions=torch.cat([prefix.positions.flatten(), text_positions]),
        text_mask=after_prefix(prefix, sequence_mask(text))[:, None],
        prefix_length=prefix_length,
        prefix_mask=prefix_mask,
        text=text,
    )


def sequence_mask(text: PackedText) -> Tensor:
    """Return which text tokens each text token attends to: [images, row length, row length]."""
    place = torch.arange(text.rows.shape[1], device=text.rows.device)
    causal = place[None, :] <= place[:, None]
    bidirectional = text.bidirectional[text.rows].bool()[:, :, None]
    same_sequence = text.sequence_ids[:, :, None] == text.sequence_ids[:, None, :]
    return same_sequence & (causal | bidirectional)


def after_prefix(prefix: Prefix, text_mask: Tensor) -> Tensor:
    """Extend [images, queries, text keys] to [images, queries, prefix keys + text keys]."""
    images, queries, _ = text_mask.shape
    valid = text_mask.new_ones(images, prefix.tokens.shape[1]) if prefix.valid is None else prefix.valid
    return torch.cat([valid[:, None, :].expand(-1, queries, -1), text_mask], dim=2)


def padding_mask(valid: Tensor | None) -> Tensor | None:
    """Turn [images, keys] into a mask that is the same for every head and query."""
    return None if valid is None else valid[:, None, None, :]
