"""The network: a vision tower, masks, the stack and its heads."""
