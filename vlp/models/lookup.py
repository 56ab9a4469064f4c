"""Finding a baseline or a language model family by its name, with no registry."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


def submodule(package: str, name: str, having: str) -> ModuleType | None:
    """Return the module `name` of `package`, if it exists and defines `having`.

    The name may come from a stored model, so it cannot reach anything outside the package.
    """
    if not (name.isidentifier() and find_spec(f"{package}.{name}")):
        return None
    module = import_module(f"{package}.{name}")
    return module if hasattr(module, having) else None
