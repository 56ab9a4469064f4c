"""Dropout that is cheap on a CPU."""

import torch
from torch import Tensor, nn


class FastDropout(nn.Dropout):
    """Torch draws one random number for each element, on a single core. Here one 64-bit draw serves four elements."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu) or torch.compiler.is_compiling():
            return super().forward(input)
        draws = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        uniform = draws.view(torch.int16)[: input.numel()].view(input.shape)
        kept = uniform >= round(self.p * 2**16) - 2**15
        return (input * kept.to(input.dtype)).mul_(1 / (1 - self.p))
