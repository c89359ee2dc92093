"""Modules for the code that follows a product or a convolution, so that a model can be an `nn.Sequential`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


class Apply(nn.Module):
    """Calls `function(x)`, or with a shape `function(x, parameter)`."""

    def __init__(self, function: Callable[..., Tensor], shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.function = function
        self.parameter = None if shape is None else nn.Parameter(torch.randn(shape))

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x) if self.parameter is None else self.function(x, self.parameter)
