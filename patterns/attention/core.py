"""`fusion::attention`: softmax(score(q k^T)) v, and the two kernel ops under it.

q, k and v are [*batch, tokens, size], and the operands [*batch, queries, keys]. All broadcast along the batch, and the
operands along the tokens too. `order` lists the output's dims, outermost in memory first. Dropout needs a `seed`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Gpu, Launch, Work, composite_op, kernel_op, vjp

from ..common.sizes import WARP, ceil_div, fragments_in
from ..common.tensors import DTYPES, needs_grad
from . import dropout
from .scores import MAX_OPERANDS, MAX_SIZE, MAX_TOKENS, Scores
from .source import Source, require
from .work import warps_work

_WARPS = 4
_COMMON = "Tensor q, Tensor k, Tensor v, Tensor[] operands, str scores, int[] order"


def _pairs(q: Tensor, k: Tensor, v: Tensor, operands: Sequence[Tensor], text: str) -> tuple[int, ...]:
    """[*batch, queries, keys]. Raises unless the kernels could index the tensors safely."""
    require(q.dim() > 2 and all(x.dim() == q.dim() for x in (k, v, *operands)), "all tensors need the same batch dims")
    require(all(x.dtype in CUDA_TYPES for x in (q, k, v)), "q, k and v must be float32, float16 or bfloat16")
    require(all(x.dtype in (*CUDA_TYPES, torch.bool) for x in operands), "an operand is neither a float nor a bool")
    require(len(operands) == len(Scores.parse(text).operands) <= MAX_OPERANDS, "the scores take other operands")
    require(q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2], "the sizes of q, k and v do not fit")
    require(all(0 < x.shape[-2] <= MAX_TOKENS for x in (q, k)), f"there must be 1 to {MAX_TOKENS} tokens")
    require(all(0 < x.shape[-1] <= MAX_SIZE for x in (q, v)), f"a head's size must be 1 to {MAX_SIZE}")
    shape = *torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, *operands))), q.shape[-2], k.shape[-2]
    require(all(torch.broadcast_shapes(x.shape, shape) == shape for x in operands), "an operand does not broadcast")
    return shape


def _empty_like(x: Tensor, pairs: Sequence[int], order: Sequence[int]) -> Tensor:
    return torch.empty_permuted((*pairs[:-2], *x.shape[-2:]), list(order), dtype=x.dtype, device=x.device)


def draw(seed: Tensor, pairs: Sequence[int]) -> Tensor:
    return dropout.weights_noise(seed, 0, math.prod(pairs[:-2]), 1, *pairs[-2:]).reshape(pairs)


def _factors(seed: Tensor | None, q: Tensor, k: Tensor, v: Tensor, operands: Sequence[Tensor], text: str) -> Any:
    return dropout.factors(Scores.parse(text).dropout, seed, lambda x: draw(x, _pairs(q, k, v, operands, text)))


def _source(
    seed: Tensor | None, q: Tensor, k: Tensor, v: Tensor, operands: Sequence[Tensor], text: str
) -> tuple[Source, tuple[int]]:
    """With the `Problem`, and the grid."""
    scores, (*batch, queries, keys) = Scores.parse(text), _pairs(q, k, v, operands, text)
    per_warp = dropout.sequences_per_square(queries, keys)
    source = Source(Precision=scores.factors.type, kSoftmax=scores.softmax_constant, score=scores.function)
    source.define(
        kQueryFragments=fragments_in(queries),
        kKeyFragments=fragments_in(keys),
        kSize=q.shape[-1],
        kValueSize=v.shape[-1],
    )
    source.batch(batch)
    source.add(queries, keys, per_warp)
    source.batched(Query=q, Key=k, Value=v)
    source.define(ScoreOperands=source.operands(operands, len(batch)), kDropout=scores.dropout)
    source.add(seed)
    return source, (ceil_div(math.prod(batch), per_warp * _WARPS),)


def _work(gpu: Gpu, grid: tuple[int], arguments: Sequence[Any], products: int) -> Work:
    """`products` counts those that are as large as the scores', with any that are made again."""
    (q, k, _, _, text), warps = arguments[:5], grid[0] * _WARPS
    pairs = math.prod(map(fragments_in, (*q.shape[-2:], k.shape[-2])))
    return warps_work(gpu, Scores.parse(text).factors, warps, products * pairs)


def _empty_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    operands: Sequence[Tensor],
    text: str,
    order: Sequence[int],
    dtypes: str,
    seed: Tensor | None,
) -> list[Tensor]:
    dropout.check_seed(seed, Scores.parse(text).dropout)
    pairs, (dtype, *weights) = _pairs(q, k, v, operands, text), (DTYPES[name] for name in dtypes.split())
    output = torch.empty_permuted((*pairs[:-1], v.shape[-1]), list(order), dtype=dtype, device=q.device)
    return [output, *(q.new_empty(pairs, dtype=each) for each in weights)]


def _forward(q: Tensor, k: Tensor, v: Tensor, operands: Sequence[Tensor], text: str, *options: Any) -> list[Tensor]:
    outputs = _empty_forward(q, k, v, operands, text, *options)
    results = Scores.parse(text).forward(q, k, v, operands, _factors(options[-1], q, k, v, operands, text))
    return [output.copy_(result) for output, result in zip(outputs, results, strict=False)]


def plan_forward(gpu: Gpu, outputs: Sequence[Tensor], *arguments: Any) -> list[Launch]:
    source, grid = _source(arguments[-1], *arguments[:5])
    source.batched(Output=outputs[0], Weights=outputs[-1])
    source.define(kWeights=len(outputs) > 1)
    return [source.launch("core_forward", grid, _WARPS * WARP, work=_work(gpu, grid, arguments, products=2))]


def _empty_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    operands: Sequence[Tensor],
    text: str,
    order: Sequence[int],
    grad: Tensor,
    grad_weights: Tensor | None,
    wanted: Sequence[int],
    seed: Tensor | None,
) -> list[Tensor]:
    dropout.check_seed(seed, Scores.parse(text).dropout)
    pairs = _pairs(q, k, v, operands, text)
    fits = grad.shape == (*pairs[:-1], v.shape[-1]) and (grad_weights is None or grad_weights.shape == pairs)
    require(fits, "a gradient has the wrong shape")
    return [
        *(_empty_like(x, pairs, order) for x in (q, k, v)),
        *(q.new_empty(pairs, dtype=torch.float32) for _ in wanted),
    ]


def _backward(q: Tensor, k: Tensor, v: Tensor, operands: Sequence[Tensor], text: str, *more: Any) -> list[Tensor]:
    outputs, (_, grad, grad_weights, wanted, seed) = _empty_backward(q, k, v, operands, text, *more), more
    grads = Scores.parse(text).backward(q, k, v, operands, _factors(seed, q, k, v, operands, text), grad, grad_weights)
    return list(map(Tensor.copy_, outputs, [*grads[:3], *(grads[3 + i] for i in wanted)]))


def plan_backward(gpu: Gpu, outputs: Sequence[Tensor], *arguments: Any) -> list[Launch]:
    operands, text, _, grad, grad_weights, wanted, seed = arguments[3:]
    source, grid = _source(seed, *arguments[:5])
    source.batched(Output=grad, Weights=grad if grad_weights is None else grad_weights)
    source.batched(GradQuery=outputs[0], GradKey=outputs[1], GradValue=outputs[2])
    for i in range(len(operands) or 1):
        x = outputs[3 + wanted.index(i)] if i in wanted else grad
        source.strided(x, x.dim())
    source.define(kWeights=grad_weights is not None, kOperandGrads=sum(1 << i for i in wanted))
    source.define(score_vjp=vjp(Scores.parse(text).function))
    return [source.launch("core_backward", grid, _WARPS * WARP, work=_work(gpu, grid, arguments, products=7))]


# `dtypes` names that of the output, and that of the weights if they are wanted too.
forward_op = kernel_op(
    f"attention_forward({_COMMON}, str dtypes, Tensor? seed) -> Tensor[]",
    fake=_empty_forward,
    reference=_forward,
    plan=plan_forward,
)
# Gives the gradients of q, k, v and the `wanted` operands, before any sum over what they broadcast along.
backward_op = kernel_op(
    f"attention_backward({_COMMON}, Tensor grad, Tensor? grad_weights, int[] wanted, Tensor? seed) -> Tensor[]",
    fake=_empty_backward,
    reference=_backward,
    plan=plan_backward,
)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: str, order: Sequence[int], dtypes: str, seed: Any, *tensors: Tensor) -> Any:
        ctx.options = text, order
        ctx.save_for_backward(seed, *tensors)
        return tuple(forward_op(*tensors[:3], tensors[3:], text, order, dtypes, seed))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, grad_weights: Tensor | None = None) -> Sequence[Tensor | None]:
        (seed, *tensors), needed = ctx.saved_tensors, ctx.needs_input_grad[4:]
        wanted = [i for i, needs in enumerate(needed[3:]) if needs]
        results = backward_op(*tensors[:3], tensors[3:], *ctx.options, grad, grad_weights, wanted, seed)
        grads = dict(zip([0, 1, 2, *(3 + i for i in wanted)], results, strict=True))
        return *[None] * 4, *(grads[i].sum_to_size(x.shape) if needed[i] else None for i, x in enumerate(tensors))


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    operands: Sequence[Tensor],
    text: str,
    order: Sequence[int],
    dtypes: str,
    seed: Tensor | None = None,
) -> list[Tensor]:
    if needs_grad(q, k, v, *operands):
        return list(_Attention.apply(text, order, dtypes, seed, q, k, v, *operands))
    return list(forward_op(q, k, v, operands, text, order, dtypes, seed))


attention = composite_op(f"attention({_COMMON}, str dtypes, Tensor? seed=None) -> Tensor[]", _attention)
