"""`torch.cdist` to a few points, written out in the form that PyTorch itself would choose."""

import torch
from torch import Tensor

from . import sizes

_FEW_POINTS = 25  # up to which, on both sides, PyTorch takes differences by default
_BY_SIZE, _BY_PRODUCT = "use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist"


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _BY_SIZE) -> Tensor:
    points, width = map(sizes.simplified, x2.shape[-2:])
    is_small = isinstance(points, int) and isinstance(width, int) and 0 < points <= sizes.WIDEST and width > 0
    is_plain = x1.dtype == x2.dtype == torch.float32 and not torch.is_autocast_enabled(x1.device.type)
    if is_small and is_plain and p in (1, 2) and not sizes.equal(x1.numel(), 0):
        is_many = compute_mode == _BY_SIZE and (points > _FEW_POINTS or x1.shape[-2] > _FEW_POINTS)
        if p == 2 and (compute_mode == _BY_PRODUCT or is_many):
            return _by_product(x1, x2).contiguous()
        if points * width <= sizes.WIDEST:
            return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1).contiguous()  # type: ignore[no-any-return]
    return torch.cdist(x1, x2, p, compute_mode)  # type: ignore[no-any-return]


def _by_product(x1: Tensor, x2: Tensor) -> Tensor:
    """A distance of zero passes no gradient."""
    norms = x1.square().sum(-1, keepdim=True) + x2.square().sum(-1).unsqueeze(-2)
    squares = norms - 2 * (x1 @ x2.mT)
    is_zero = squares <= 0
    return squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
