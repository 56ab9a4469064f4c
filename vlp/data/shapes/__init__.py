"""The built-in data: scenes of coloured shapes, drawn from a seed, whose truth is known."""
