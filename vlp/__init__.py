"""Vision-language pretraining: one transformer that reads an image and writes about it.

`load` returns a saved model, and `pretrain` and `finetune` train one. The `vlp` command in `cli/` does the same from a
shell. To read the code, begin with `recipes/`, which hands `data/`, a network from `models/` and one of the `tasks/` to
the loop in `train/`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vlp.version import __version__

if TYPE_CHECKING:
    from vlp.api import finetune, pretrain
    from vlp.pretrained import load

__all__ = ["__version__", "finetune", "load", "pretrain"]

# These are imported on first use, so that `import vlp` and `vlp --help` do not wait for torch.
_MODULES = {"load": "vlp.pretrained", "pretrain": "vlp.api", "finetune": "vlp.api"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'vlp' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    """List the names that are not imported yet too, so that a notebook completes them."""
    return sorted({*globals(), *__all__})
