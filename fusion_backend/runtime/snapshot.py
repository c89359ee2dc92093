"""`fusion::snapshot`: copies of some tensors, made in one launch. Inductor would remove a `clone`.

Calls that differ in their `tag` are not merged into one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..torch_private import keeping_version
from . import copies
from .config import Config
from .ops import composite_op, kernel_op
from .plan import Gpu, Launch

_TENSORS = 64  # in one launch, whose parameters then take 2 KB


def _empty(tensors: Sequence[Tensor], tag: int) -> list[Tensor]:
    return [torch.empty_like(x) for x in tensors]


def _plan(gpu: Gpu, outputs: Sequence[Tensor], tensors: Sequence[Tensor], tag: int) -> list[Launch]:
    pairs = [(x, y) for x, y in zip(tensors, outputs, strict=True) if x.numel()]
    if not all(has_strides_of(x, y) for x, y in pairs):
        raise ValueError("fusion::snapshot_forward: a tensor has gaps, or elements that share memory")
    launches = []
    for first in range(0, len(pairs), _TENSORS):
        sources, targets = zip(*pairs[first : first + _TENSORS], strict=True)
        count = copies.capacity(len(sources))
        arguments, chunks = copies.arguments(sources, targets, count)
        kernel = Config(kTensors=count, kThreads=copies.THREADS).kernel("common/snapshot.cu", "snapshot")
        launches.append(Launch(kernel, (chunks,), copies.THREADS, arguments))
    return launches


def has_strides_of(x: Tensor, other: Tensor) -> bool:
    dims = zip(x.shape, x.stride(), other.stride(), strict=True)
    return all(statically_known_true(size == 1) or statically_known_true(a == b) for size, a, b in dims)


_SCHEMA = "(Tensor[] tensors, int tag) -> Tensor[]"
forward_op = kernel_op(f"snapshot_forward{_SCHEMA}", fake=_empty, reference=lambda tensors, tag: tensors, plan=_plan)


def without_gaps(x: Tensor) -> Tensor:
    """The tensor itself, or else a copy of it that `forward_op` takes."""
    return x if has_strides_of(x, torch.empty_like(x, device="meta")) else x.clone()


def _dense(x: Tensor) -> Tensor:
    """Without the dims along which it is broadcast, and without gaps."""
    for dim, stride in enumerate(x.stride()):
        if statically_known_true(stride == 0) and not statically_known_true(x.shape[dim] <= 1):
            x = x.narrow(dim, 0, 1)
    return without_gaps(x)


class _Snapshot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tag: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        pairs = zip(tensors, forward_op([_dense(x) for x in tensors], tag), strict=True)
        results = [y if y.shape == x.shape else y.expand(x.shape) for x, y in pairs]
        steady = (y for y, needed in zip(results, ctx.needs_input_grad[1:], strict=True) if not needed)
        ctx.mark_non_differentiable(*steady)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Sequence[Tensor | None]:
        return None, *grads


snapshot = composite_op(f"snapshot{_SCHEMA}", lambda tensors, tag: list(_Snapshot.apply(tag, *tensors)))


def _write_back(target: Tensor, source: Tensor) -> None:
    """It leaves the version alone, as a kernel's write does, and as a batch norm's to its statistics."""
    with keeping_version(target):
        target.copy_(source)


write_back = composite_op("snapshot_write_back(Tensor(a!) target, Tensor source) -> ()", _write_back)
