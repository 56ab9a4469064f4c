"""The head that gives a model tokens for boxes."""

from vlp.models.heads import Head
from vlp.models.spec import ModelSpec
from vlp.tasks.locations.head import LocationHead
from vlp.tasks.locations.tokens import BOX, TIMED_BOX

USUAL_PHRASE_LENGTH = 12


class BoxHead(LocationHead):
    """A box is four location tokens. In a model of clips it is `timed`, and a fifth token before them says when.

    Each side of the picture is cut into `bins`. The model names a box in at most `max_phrase_length` tokens.
    """

    name = "boxes"
    if_missing = "this model has not learned to place boxes; finetune it with `vlp finetune ground`"

    def __init__(
        self, spec: ModelSpec, timed: bool, bins: int = 64, max_phrase_length: int = USUAL_PHRASE_LENGTH
    ) -> None:
        axes = TIMED_BOX if timed else BOX
        super().__init__(spec, axes, bins, timed=timed, bins=bins, max_phrase_length=max_phrase_length)
        self.max_phrase_length = max_phrase_length

    def continues(self, old: Head) -> bool:
        return isinstance(old, BoxHead) and old.tokens == self.tokens
