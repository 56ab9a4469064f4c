"""The built-in data: scenes of coloured shapes, drawn from a seed, whose truth is known."""

from vlp.data.shapes.language import WORDS

__all__ = ["WORDS"]
