"""The base class of what a task adds to a network."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

from torch import nn

from vlp.errors import UserError
from vlp.models.captioner import Captioner
from vlp.models.spec import ModelSpec


class Head(nn.Module):
    """A task's own weights and settings. It is trained, stored and loaded with the network that holds it.

    A stored head is built again as `cls(spec, **settings)`. So a subclass takes the network's `ModelSpec` and then its
    settings by name, and hands those settings to this constructor. They must be what JSON can hold.
    """

    name: ClassVar[str]  # This is its key in `network.heads` and in a stored model.
    if_missing: ClassVar[str] = "this model has not been trained for this task"

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = settings

    @classmethod
    def rebuilt(cls, spec: ModelSpec, settings: Mapping[str, Any]) -> Self:
        """Return a head with these settings and new weights."""
        constructor: Callable[..., Self] = cls
        return constructor(spec, **settings)

    @classmethod
    def find(cls, network: nn.Module) -> Self | None:
        """Return the network's head of this class, if it has one."""
        return next((head for head in network.get_submodule("heads").children() if isinstance(head, cls)), None)

    @classmethod
    def of(cls, network: nn.Module) -> Self:
        """Return the network's head of this class, or raise an error that says how to get one."""
        if (head := cls.find(network)) is None:
            raise UserError(cls.if_missing)
        return head

    def continues(self, old: "Head") -> bool:
        """Say whether this new head takes over the weights of the starting model's head of the same name."""
        return self.settings == old.settings

    def extend(self, captioner: Captioner) -> Captioner:
        """Return the captioner as it is with this head. A head that adds tokens to the vocabulary overrides this."""
        return captioner


def head_class(name: str) -> type[Head] | None:
    """Return the class of a stored head. A stored file imports nothing, so the program must have defined the class."""
    defined = [cls for cls in _subclasses(Head) if vars(cls).get("name") == name]
    return defined[-1] if defined else None  # A notebook may have defined it again.


def _subclasses(base: type[Head]) -> Iterator[type[Head]]:
    for cls in base.__subclasses__():
        yield cls
        yield from _subclasses(cls)
