"""The linear layer that baselines are written with. It is torch's own, and `vlp.kernels` speeds it up from outside."""

from torch.nn import Linear

__all__ = ["Linear"]
