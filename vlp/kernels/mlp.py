"""MLPs whose first layer also applies the activation, which saves passes over the widest tensor of a block.

Where something else has taken a layer's place, as an adapter does, they compute the plain form.
"""

import timm
from timm.layers import QuickGELU
from torch import Tensor

from vlp.kernels.linear import FastLinear
from vlp.models.language.bert import GeluMlp

_QUICK_GELU_SLOPE = 1.702


class FusedGeluMlp(GeluMlp):
    def forward(self, hidden: Tensor) -> Tensor:
        if type(self.up) is not FastLinear:
            return super().forward(hidden)
        return self.down(self.up(hidden, activation="gelu"))


class FusedQuickGeluMlp(timm.layers.Mlp):
    """CLIP's x·σ(1.702x) is SiLU between two scalings, and both of those can be done on the narrow side."""

    def forward(self, x: Tensor) -> Tensor:
        if not (isinstance(self.act, QuickGELU) and type(self.fc1) is type(self.fc2) is FastLinear):
            return super().forward(x)
        wide = self.fc1(x * _QUICK_GELU_SLOPE, activation="silu", bias_scale=_QUICK_GELU_SLOPE)
        narrow = self.fc2(self.norm(self.drop1(wide)), bias_scale=_QUICK_GELU_SLOPE)
        return self.drop2(narrow / _QUICK_GELU_SLOPE)
