"""What a user chooses about the model, and the sizes that follow from it."""

from dataclasses import dataclass, field
from typing import Any

from vlp.settings import at_least, within


@dataclass
class ModelConfig:
    """The model.

    Args:
        tower: A timm ViT or CNN.
        tower_pretrained: Start the tower from timm's weights, not from scratch.
        tower_options: More arguments for `timm.create_model`.
        freeze_tower: Leave the tower's weights as they are.
        image_size: The side of the square that the tower sees, in pixels.
        pool: Average the tower's grid in cells of this many patches a side.
        frames: How many frames of a clip the model sees. With more than one it has a time embedding.
        clip_pool: Pool each of several frames by this much more, to keep the prefix short.
        bert: The BERT checkpoint that gives the stack its size, weights and vocabulary. With null it starts from
            scratch, with a vocabulary that can spell any text.
        width: Of a stack with no BERT.
        depth: Of a stack with no BERT.
        heads: Of a stack with no BERT.
        dropout: In the stack, on the embeddings and on each block's output.
        max_tokens: Longer captions are cut to this many tokens in training.
    """

    tower: str = "vlp_tiny"
    tower_pretrained: bool = False
    tower_options: dict[str, Any] = field(default_factory=dict)
    freeze_tower: bool = False
    image_size: int = 64
    pool: int = 1
    frames: int = 1
    clip_pool: int = 2
    bert: str | None = None
    width: int = 128
    depth: int = 2
    heads: int = 4
    dropout: float = 0.0
    max_tokens: int = 64

    def __post_init__(self) -> None:
        at_least(
            1, "--model.", self, "image_size", "pool", "frames", "clip_pool", "width", "depth", "heads", "max_tokens"
        )
        within(0, 0.9, "--model.", self, "dropout")


@dataclass(frozen=True)
class StackShape:
    vocabulary: int
    positions: int
    width: int
    depth: int
    heads: int
    inner_width: int
    norm_eps: float = 1e-12


@dataclass(frozen=True)
class TowerShape:
    width: int
    side: int  # of the square grid, in patches
    extra: int  # class and register tokens, which come before the grid
    mean: tuple[float, ...]
    std: tuple[float, ...]
    flops: int  # of the forward pass on one whole image


@dataclass(frozen=True)
class Blueprint:
    """All that it takes to build the network again with no download."""

    config: ModelConfig
    stack: StackShape
    tower: TowerShape | None  # None for a model that takes stored features
    visual_width: int
    limited_words: int = 0  # how many words the head can write; 0 is all
    answers: int = 0  # the classes of the answer head
    embeds: bool = False  # whether it has a joint embedding of images and texts
    git: bool = False  # GIT's head is untied and has no transform
    resize_to: int | None = None  # GIT resizes the shorter side to this and takes the middle
