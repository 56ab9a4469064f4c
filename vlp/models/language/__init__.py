"""The language models. `base.py` has the interface, and each other module is one family that implements it.

A family's module has a `Model`, which is a `LanguageModel`, and a `Spec`, which is the dataclass of its sizes.
"""

from types import ModuleType

from vlp.errors import UserError
from vlp.models.lookup import submodule


def language_family(name: str) -> ModuleType:
    """Return the module of the family that a spec names."""
    if (module := submodule(__name__, name, having="Model")) is None:
        raise UserError(f"there is no language model family {name!r} in vlp/models/language; upgrade vlp")
    return module
