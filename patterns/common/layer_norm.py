"""A layer norm over the last dim and its derivative in PyTorch's ops, in float32."""

import torch
from torch import Tensor


def _standardised(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    centred = x.float() - x.float().mean(-1, keepdim=True)
    scale = torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    return centred * scale, scale


def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return _standardised(x, eps)[0] * (1 if weight is None else weight) + (0 if bias is None else bias)


def backward(x: Tensor, weight: Tensor | None, eps: float, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of x, and each row's terms of that of the weight."""
    (standard, scale), scaled = _standardised(x, eps), grad.float() * (1 if weight is None else weight)
    along = (scaled * standard).mean(-1, keepdim=True)
    return (scaled - scaled.mean(-1, keepdim=True) - along * standard) * scale, grad * standard
