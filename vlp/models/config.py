"""What a user chooses about the model, and the sizes that follow from it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from vlp.tasks.locations.tokens import LocationTokens
from vlp.settings import at_least, within

BUILT_IN_TOWER = "vlp_tiny"


@dataclass
class ModelConfig:
    """The model.

    Args:
        tower: A timm ViT or CNN.
        tower_pretrained: Start the tower from timm's weights, not from scratch. By default it does, if it is timm's.
        tower_options: More arguments for `timm.create_model`.
        freeze_tower: Leave the tower's weights as they are.
        image_size: The side of the square that the tower sees, in pixels.
        pool: Average the tower's grid in cells of this many patches a side.
        frames: How many frames of a clip the model sees. With more than one it has a time embedding.
        clip_pool: Pool each of several frames by this much more, to keep the prefix short.
        window: How many frames of a long video are searched for events at once.
        fps: How many of a long video's frames are looked at in each second.
        decoder: A module of vlp/models/classic, in place of the unified stack. --architecture sets it.
        encoder: What that decoder is shown: all parts, a vector for each frame, or one for each chunk of frames.
        decoder_width: Of that decoder. By default BERT's, whose word vectors it then starts from.
        bert: The BERT checkpoint that gives the stack its size, weights and vocabulary. With null it starts from
            scratch, with a vocabulary that can spell any text.
        width: Of a stack with no BERT.
        depth: Of a stack with no BERT, and of a baseline's layers of attention.
        heads: Of a stack with no BERT.
        dropout: In the stack, on the embeddings and on each block's output.
        max_tokens: Longer texts are cut to this many tokens in training. By default 128 in pretraining, and in
            finetuning as many as the model has positions for.
    """

    tower: str = BUILT_IN_TOWER
    tower_pretrained: bool | None = None
    tower_options: dict[str, Any] = field(default_factory=dict)
    freeze_tower: bool = False
    image_size: int = 64
    pool: int = 1
    frames: int = 1
    clip_pool: int = 2
    window: int = 64
    fps: float = 1.0
    decoder: str | None = None
    encoder: Literal["parts", "frames", "chunks"] = "parts"
    decoder_width: int | None = None
    bert: str | None = None
    width: int = 128
    depth: int = 2
    heads: int = 4
    dropout: float = 0.0
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        at_least(
            1, "--model.", self, "image_size", "pool", "frames", "clip_pool", "width", "depth", "heads", "max_tokens"
        )
        at_least(1, "--model.", self, "decoder_width")
        within(4, 512, "--model.", self, "window")
        within(0.01, 60, "--model.", self, "fps")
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
class ModelSpec:
    """All that it takes to build the network again with no download."""

    config: ModelConfig
    stack: StackShape
    tower: TowerShape | None  # None for a model that takes stored features
    visual_width: int
    limited_words: int = 0  # how many words the head can write; 0 is all
    answers: int = 0  # the classes of the answer head
    embeds: bool = False  # whether it has a joint embedding of images and texts
    marks: LocationTokens | None = None  # its tokens for times or places
    topics: int = 0  # that it predicts for the interpretive loss
    flow_width: int = 0  # how many of the stored features' last columns are a second stream
    trained_on_boxes: bool = False  # whether its stored features are known to have come with boxes
    git: bool = False  # GIT's head is untied and has no transform
    resize_to: int | None = None  # GIT resizes the shorter side to this and takes the middle

    @property
    def relates_boxes(self) -> bool:
        """Say whether the model's attention rests on where its regions lie."""
        return self.config.decoder == "object_relation"

    @property
    def tokens(self) -> int:
        """Words and marks."""
        return self.marks.tokens.stop if self.marks else self.stack.vocabulary
