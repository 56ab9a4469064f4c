"""Choosing location tokens from the probabilities, [vocabulary], that a program is sent."""

import numpy as np

from vlp.tasks.locations.tokens import LocationTokens

# A value counts with its neighbours. An edge's probability is spread over several, and so is what counts as right.
_NEIGHBOURHOODS = {"t": np.array([0.5, 1, 0.5]), "x": np.hanning(11), "y": np.hanning(11)}


def location_probability(tokens: LocationTokens, probs: np.ndarray) -> float:
    """Return the probability that the next token is any location token."""
    return float(probs[tokens.first :].sum())


def likeliest_value(tokens: LocationTokens, probs: np.ndarray, edge: int, low: int, high: int) -> tuple[int, float]:
    """Return an edge's likeliest value from `low` to `high`, and the share of its probability that lies near there."""
    ids, neighbourhood = tokens.edge(edge), _NEIGHBOURHOODS[tokens.axes[edge]]
    of_values = probs[ids.start : ids.stop].astype(float) + 1e-30
    # Mirroring keeps the border, which many boxes and events touch, from being outweighed by the values beside it.
    mirrored = np.pad(of_values / of_values.sum(), len(neighbourhood) // 2, mode="reflect")
    blurred = np.convolve(mirrored, neighbourhood, mode="valid")
    value = low + int(blurred[low : high + 1].argmax())
    return value, min(1.0, float(blurred[value]))
