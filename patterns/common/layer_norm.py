"""A layer norm over the last dim and its derivative in PyTorch's ops, in float32.

Unless it `centres`, it is an RMS norm.
"""

import torch
from torch import Tensor


def _centred(x: Tensor, centres: bool) -> Tensor:
    return x - x.mean(-1, keepdim=True) if centres else x


def _standardised(x: Tensor, eps: float, centres: bool) -> tuple[Tensor, Tensor]:
    centred = _centred(x.float(), centres)
    scale = torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    return centred * scale, scale


def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centres: bool = True) -> Tensor:
    return _standardised(x, eps, centres)[0] * (1 if weight is None else weight) + (0 if bias is None else bias)


def backward(x: Tensor, weight: Tensor | None, eps: float, grad: Tensor, centres: bool = True) -> tuple[Tensor, Tensor]:
    """The gradient of x, and each row's terms of that of the weight."""
    (standard, scale), scaled = _standardised(x, eps, centres), grad.float() * (1 if weight is None else weight)
    along = (scaled * standard).mean(-1, keepdim=True)
    return (_centred(scaled, centres) - along * standard) * scale, grad * standard
