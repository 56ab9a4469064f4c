"""A model as users hold it: loading, saving and captioning."""

from vlp.pretrained.model import Caption, Model
from vlp.pretrained.store import load

__all__ = ["Caption", "Model", "load"]
