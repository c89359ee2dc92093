"""`fusion::attention_norm`: layer_norm(a + b) over the last dim, and the two kernel ops under it.

a and b have the same number of dims, and broadcast along all but the last.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Gpu, Launch, composite_op, kernel_op, size_hint

from ..common import layer_norm
from ..common.sizes import WARP, ceil_div, power_of_two
from ..common.tensors import DTYPES, dtype_name, dtype_of, needs_grad, pack_of
from ..rows import calls
from .source import Source, require
from .work import norm_work

MAX_WIDTH = 1024

_THREADS = 256
_SHARES = 512  # of the parameters' gradients, and so thread blocks in the backward pass
_ELEMENTS = 8  # that a lane has of a row, unless that takes more than a warp


def _check(tensors: Sequence[Tensor | None], parameters: Sequence[Tensor | None]) -> torch.Size:
    given, vectors = ([x for x in group if x is not None] for group in (tensors, parameters))
    shape = torch.broadcast_shapes(*(x.shape for x in given))
    require(all(x.dtype in CUDA_TYPES for x in given + vectors), "a norm takes float32, float16 and bfloat16")
    require(all(x.dim() == len(shape) > 1 and x.shape[-1] == shape[-1] for x in given), "a norm's inputs do not fit")
    require(all(x.shape == shape[-1:] and x.is_contiguous() for x in vectors), "a norm's parameters do not fit")
    require(0 < shape[-1] <= MAX_WIDTH, f"a norm's width must be 1 to {MAX_WIDTH}")
    return shape


def _lanes(width: int) -> int:
    return min(WARP, power_of_two(ceil_div(width, _ELEMENTS)))


def _row_blocks(shape: Sequence[int]) -> int:
    return ceil_div(math.prod(shape[:-1]), _THREADS // _lanes(int(shape[-1])))


def _source(shape: Sequence[int], read: Sequence[Tensor | None]) -> Source:
    pack = math.gcd(4, shape[-1])
    aligned = all(pack_of(x) == pack and x.stride(-1) == 1 for x in read if x is not None)
    source = Source(kWidth=shape[-1], kLanes=_lanes(shape[-1]), kPack=pack, kAllPack=aligned, kThreads=_THREADS)
    source.batch(shape[:-1])
    return source


def _rows(source: Source, **tensors: Tensor) -> None:
    source.batched(**{name: x.unsqueeze(-2) for name, x in tensors.items()})


def _empty_forward(
    a: Tensor, b: Tensor, weight: Tensor | None, bias: Tensor | None, _: float, dtypes: str
) -> list[Tensor]:
    return [a.new_empty(_check([a, b], [weight, bias]), dtype=DTYPES[name]) for name in dtypes.split()]


def _forward(a: Tensor, b: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtypes: str) -> list[Tensor]:
    outputs, total = _empty_forward(a, b, weight, bias, eps, dtypes), a.float() + b
    return list(map(Tensor.copy_, outputs, [layer_norm.forward(total, weight, bias, eps), total]))


def plan_forward(gpu: Gpu, outputs: Sequence[Tensor], a: Tensor, b: Tensor, *more: Any) -> list[Launch]:
    weight, bias, eps, _ = more
    source = _source(outputs[0].shape, [a, b, weight, bias])
    source.define(Weight=dtype_of(weight), Bias=dtype_of(bias), kSum=len(outputs) > 1)
    _rows(source, A=a, B=b)
    source.add(weight, bias, float(eps))
    _rows(source, Output=outputs[0], Sum=outputs[-1])
    return [source.launch("norm_forward", (_row_blocks(outputs[0].shape),), _THREADS, work=norm_work(a.shape[-1]))]


def _empty_backward(
    total: Tensor, weight: Tensor | None, _: float, grad: Tensor, grad_sum: Tensor | None, dtypes: str, shares: int
) -> list[Tensor]:
    shape = _check([total, grad, grad_sum], [weight])
    require(shares > 0, "the parameters' gradients need a share")
    grads = [total.new_empty(shape, dtype=DTYPES[name]) for name in dtypes.split()]
    return [*(total.new_empty(shares, shape[-1], dtype=torch.float32) for _ in range(2)), *grads]


def _backward(
    total: Tensor, weight: Tensor | None, eps: float, grad: Tensor, grad_sum: Tensor | None, *options: Any
) -> list[Tensor]:
    outputs = _empty_backward(total, weight, eps, grad, grad_sum, *options)
    result, weight_terms = layer_norm.backward(total, weight, eps, grad)
    for shares, terms in zip(outputs, (weight_terms, grad.float()), strict=False):
        shares.zero_()[0] = terms.flatten(0, -2).sum(0)
    return [*outputs[:2], *(x.copy_(result + (0 if grad_sum is None else grad_sum)) for x in outputs[2:])]


def plan_backward(gpu: Gpu, outputs: Sequence[Tensor], total: Tensor, *more: Any) -> list[Launch]:
    weight, eps, grad, grad_sum, _, shares = more
    source = _source(outputs[-1].shape, [total, weight, grad, grad_sum])
    source.define(Weight=dtype_of(weight), kSum=grad_sum is not None, kBoth=len(outputs) > 3)
    _rows(source, Sum=total)
    source.add(weight, float(eps))
    _rows(source, Output=grad, GradSum=grad if grad_sum is None else grad_sum, A=outputs[2], B=outputs[-1])
    source.add(*outputs[:2])
    return [source.launch("norm_backward", (shares,), _THREADS, work=norm_work(grad.shape[-1]))]


# `dtypes` names that of the output, and that of the sum if it is wanted too.
forward_op = kernel_op(
    "attention_norm_forward(Tensor a, Tensor b, Tensor? weight, Tensor? bias, float eps, str dtypes) -> Tensor[]",
    fake=_empty_forward,
    reference=_forward,
    plan=plan_forward,
)
# Gives the shares of the weight's and of the bias's gradient, and then the sum's gradient in one or two `dtypes`.
backward_op = kernel_op(
    "attention_norm_backward(Tensor total, Tensor? weight, float eps, Tensor grad, Tensor? grad_sum, str dtypes, "
    "int shares) -> Tensor[]",
    fake=_empty_backward,
    reference=_backward,
    plan=plan_backward,
)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, dtypes: str, a: Tensor, b: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        names = dtypes.split()
        kept = names[1:] or [dtype_name(torch.result_type(a, b))]
        output, total = forward_op(a, b, *parameters, eps, " ".join(names[:1] + kept))
        ctx.eps, ctx.inputs = eps, [(x.shape, dtype_name(x.dtype)) for x in (a, b)]
        ctx.dtypes = list(map(dtype_of, parameters))
        ctx.save_for_backward(total, parameters[0])
        return (output, total)[: len(names)]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_sum: Tensor | None = None) -> Sequence[Tensor | None]:
        (total, weight), needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        dtypes, count = list(dict.fromkeys(name for _, name in ctx.inputs)), size_hint(_row_blocks(total.shape))
        results = backward_op(total, weight, ctx.eps, grad, grad_sum, " ".join(dtypes), min(count or 1, _SHARES))
        grads = [results[2 + dtypes.index(name)].sum_to_size(shape) for shape, name in ctx.inputs]
        wanted = [
            calls.Sum(x, shares) for x, shares, needs in zip(ctx.dtypes, results, needed[2:], strict=False) if needs
        ]
        summed = iter(calls.sums("float32", wanted))
        return None, None, *grads, *(next(summed) if needs else None for needs in needed[2:])


def _norm(a: Tensor, b: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtypes: str) -> list[Tensor]:
    parameters = [None if x is None else x.contiguous() for x in (weight, bias)]
    if needs_grad(a, b, *parameters):
        return list(_Norm.apply(eps, dtypes, a, b, *parameters))
    return list(forward_op(a, b, *parameters, eps, dtypes))


residual_norm = composite_op(
    "attention_norm(Tensor a, Tensor b, Tensor? weight, Tensor? bias, float eps, str dtypes) -> Tensor[]", _norm
)
