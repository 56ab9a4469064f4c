"""One training loop, its two engines, and the folder that a run writes."""
