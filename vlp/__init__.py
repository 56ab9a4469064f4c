"""Vision-language pretraining: one transformer that reads an image and writes about it."""

from typing import TYPE_CHECKING, Any

from vlp.version import __version__

if TYPE_CHECKING:
    from vlp.pretrained import load

__all__ = ["__version__", "load"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `vlp --help` and `vlp score` do not wait for torch.
    if name == "load":
        from importlib import import_module

        return import_module("vlp.pretrained").load
    raise AttributeError(f"module 'vlp' has no attribute {name!r}")
