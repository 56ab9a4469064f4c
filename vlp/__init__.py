"""Vision-language pretraining: one transformer that reads an image and writes about it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlp.pretrained import load

__all__ = ["load"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `vlp --help` and `vlp score` do not wait for torch.
    if name == "load":
        from importlib import import_module

        return import_module("vlp.pretrained").load
    raise AttributeError(f"module 'vlp' has no attribute {name!r}")
