"""Small questions about tensors and dtypes, for ops, plans and references."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES


def dtype_name(dtype: torch.dtype) -> str:
    """How an op's text arguments spell it."""
    return str(dtype).removeprefix("torch.")


DTYPES = {dtype_name(dtype): dtype for dtype in CUDA_TYPES}


def dtype_of(x: Tensor | None) -> torch.dtype | None:
    return None if x is None else x.dtype


def broadcast_strides(x: Tensor) -> list[int]:
    """With 0 where the size is 1."""
    return [0 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True)]


def pack_of(x: Tensor) -> int:
    """How many neighbours along the last dim can move together."""
    return math.gcd(4, x.shape[-1], x.storage_offset(), *broadcast_strides(x)[:-1]) if x.stride(-1) == 1 else 1


def or_absent(tensors: Sequence[Tensor], count: int = 1) -> Sequence[Tensor | None]:
    """Null pointers in the place of no tensors, since an array in a kernel's arguments cannot be empty."""
    return tensors or [None] * count


def scratch(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Memory for a plan, which lasts for one call."""
    return torch.empty(shape, dtype=dtype, device="meta")


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def times(a: Tensor, b: Tensor, factors: torch.dtype = torch.float32) -> Tensor:
    """A product as the tensor cores take it: the factors are rounded to a dtype, and the sums are float32."""
    return a.to(factors).float() @ b.to(factors).float()
