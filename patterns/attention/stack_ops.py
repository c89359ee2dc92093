"""`fusion::attention_encoder`, and the two kernel ops under it. Each takes a `Stack` as text, and its tensors flat."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import Gpu, Launch, composite_op, is_dynamic, kernel_op, size_hint

from ..common.tensors import DTYPES, needs_grad
from ..rows import calls
from . import stack_plan, stack_reference
from .heads import PARTS
from .source import require
from .stack import Factors, Saved, Stack, Sublayer, Tensors

_FEW_ROWS = 1024  # up to which one launch takes the gradient through all layers, and holds all their factors

_Flat = Sequence[Tensor | None]


def _present(groups: Iterable[Iterable[Any]]) -> list[Any]:
    return [x for group in groups for x in group if x is not None]


def _spans(pieces: Sequence[Tensor]) -> list[stack_plan.Span]:
    return list(zip(pieces, accumulate((x.shape[1] for x in pieces), initial=0), strict=False))


def _batch(pieces: Sequence[Tensor]) -> int:
    return torch.broadcast_shapes(*(x.shape[:1] for x in pieces))[0]  # type: ignore[no-any-return]


def _output_shape(stack: Stack, batch: int, tensors: Sequence[Tensors]) -> tuple[int, ...]:
    return batch, stack.tokens if stack.picked is None else 1, tensors[0].outer.shape[0]


def _empty_saved(stack: Stack, batch: int, tensors: Sequence[Tensors]) -> list[Saved]:
    found = []
    for kind, each in zip(stack.all_sublayers, tensors, strict=True):
        width, mixed = each.outer.shape

        def rows(columns: int, dtype: torch.dtype = stack.factor_dtype) -> Tensor:
            return tensors[0].outer.new_empty(batch * stack.tokens, columns, dtype=dtype)

        norm_input = None if kind.norm == "nowhere" else rows(width, DTYPES[stack.dtype])
        found.append(Saved(rows(width), rows(kind.parts * mixed), norm_input, rows(mixed) if kind.heads else None))
    return found


def _empty_forward(
    pieces: Sequence[Tensor], flat: _Flat, text: str, seed: Tensor | None, saves: bool, *_: bool
) -> list[Tensor]:
    stack, batch = Stack.parse(text), _batch(pieces)
    tensors = stack.check(flat, seed, batch)
    shape = _output_shape(stack, batch, tensors)
    expected = [((length, shape[2]), DTYPES[dtype]) for length, dtype in stack.pieces]
    require([(x.shape[1:], x.dtype) for x in pieces] == expected, "the input does not fit the stack")
    order = (1, 0, 2) if stack.tokens_first else (0, 1, 2)
    output = torch.empty_permuted(shape, order, dtype=DTYPES[stack.dtype], device=pieces[0].device)
    return [output, *_present(_empty_saved(stack, batch, tensors) if saves else ())]


def _forward(
    pieces: Sequence[Tensor], flat: _Flat, text: str, seed: Tensor | None, saves: bool, *_: bool
) -> list[Tensor]:
    stack, outputs = Stack.parse(text), _empty_forward(pieces, flat, text, seed, saves)
    x = torch.cat([piece.float().expand(len(outputs[0]), -1, -1) for piece in pieces], 1)
    y, saved = stack_reference.forward(stack, x.flatten(0, 1), stack.tensors(flat), seed)
    y = y.view(x.shape).narrow(1, stack.picked or 0, outputs[0].shape[1])
    return list(map(Tensor.copy_, outputs, [y, *_present(saved)]))


def plan_forward(
    gpu: Gpu,
    outputs: Sequence[Tensor],
    pieces: Sequence[Tensor],
    flat: _Flat,
    text: str,
    seed: Tensor | None,
    saves: bool,
    dynamic: bool = False,
) -> list[Launch]:
    stack = Stack.parse(text)
    ends = _spans(pieces), [(outputs[0], stack.picked or 0)]
    saved = stack.saved(outputs[1:]) if saves else ()
    return [stack_plan.launch(gpu, stack, dynamic, ends, stack.tensors(flat), seed, saved)]


def _empty_backward(
    grad: Tensor, flat: _Flat, saved: Sequence[Tensor], text: str, seed: Tensor | None, *_: bool
) -> list[Tensor]:
    stack, batch = Stack.parse(text), grad.shape[0]
    tensors = stack.check(flat, seed, batch)
    require(grad.shape == _output_shape(stack, batch, tensors), "the gradient has the wrong shape")
    kept = _empty_saved(stack, batch, tensors)
    layouts = ([(x.shape, x.dtype, x.is_contiguous()) for x in each] for each in (saved, _present(kept)))
    require(next(layouts) == next(layouts), "the saved tensors were changed")
    outputs = [grad.new_empty(batch, length, grad.shape[2], dtype=DTYPES[dtype]) for length, dtype in stack.pieces]
    for kind, each, x in zip(stack.all_sublayers, tensors, kept, strict=True):
        terms = [torch.empty_like(x.input, dtype=torch.float32) for _ in range(2 * (kind.norm != "nowhere"))]
        outputs += [
            x.input,
            x.expanded,
            *terms,
            *([] if kind.heads else [x.input.new_empty(x.input.shape[0], each.outer.shape[1])]),
        ]
    return outputs


def _backward(
    grad: Tensor, flat: _Flat, saved: Sequence[Tensor], text: str, seed: Tensor | None, *_: bool
) -> list[Tensor]:
    stack, outputs = Stack.parse(text), _empty_backward(grad, flat, saved, text, seed)
    whole = grad.new_zeros(len(grad), stack.tokens, grad.shape[2], dtype=torch.float32)
    whole.narrow(1, stack.picked or 0, grad.shape[1]).copy_(grad)
    result, factors = stack_reference.backward(
        stack, whole.flatten(0, 1), stack.tensors(flat), seed, stack.saved(saved)
    )
    pieces = result.view(whole.shape).split([length for length, _ in stack.pieces], 1)
    return list(map(Tensor.copy_, outputs, [*pieces, *_present(factors)]))


def plan_backward(
    gpu: Gpu,
    outputs: Sequence[Tensor],
    grad: Tensor,
    flat: _Flat,
    saved: Sequence[Tensor],
    text: str,
    seed: Tensor | None,
    dynamic: bool = False,
) -> list[Launch]:
    stack = Stack.parse(text)
    require(all(x.storage_offset() == 0 for x in saved), "the saved tensors were changed")
    ends, factors = ([(grad, stack.picked or 0)], _spans(outputs[: len(stack.pieces)])), outputs[len(stack.pieces) :]
    tensors = stack.tensors(flat), seed, stack.saved(saved), stack.factors(factors)
    return [stack_plan.launch(gpu, stack, dynamic, ends, *tensors)]


# Gives the output, and with `saves` all that each sublayer has `Saved`.
forward_op = kernel_op(
    "attention_encoder_forward(Tensor[] pieces, Tensor?[] tensors, str stack, Tensor? seed, bool saves, "
    "bool dynamic=False) -> Tensor[]",
    fake=_empty_forward,
    reference=_forward,
    plan=plan_forward,
    rows=lambda pieces, *_: _batch(pieces),
)
# Gives the gradient of each piece, before any sum over the batch, and then each sublayer's `Factors`.
backward_op = kernel_op(
    "attention_encoder_backward(Tensor grad, Tensor?[] tensors, Tensor[] saved, str stack, Tensor? seed, "
    "bool dynamic=False) -> Tensor[]",
    fake=_empty_backward,
    reference=_backward,
    plan=plan_backward,
    rows=lambda grad, *_: grad.shape[0],
)


def _sums(kind: Sublayer, tensors: Tensors, saved: Saved, factors: Factors) -> list[calls.Sum | None]:
    """How to find the gradient of each of a sublayer's tensors."""
    whole, count = factors.grad_expanded, len(tensors.inner)
    if kind.heads and kind.heads.shares:
        grads = [kind.heads.summed(whole, i) for i in range(count)]
    else:
        grads = whole.split(tensors.expanded, 1) if count > 1 else [whole]
    return Tensors(
        [calls.Sum(weight, grad, saved.input) for weight, grad in zip(tensors.inner, grads, strict=True)],
        [calls.Sum(bias, grad) for bias, grad in zip(tensors.inner_biases, grads, strict=True)],
        calls.Sum(tensors.outer, factors.grad_output, factors.mixed if saved.mixed is None else saved.mixed),
        calls.Sum(tensors.outer_bias, factors.grad_output),
        calls.Sum(tensors.norm_weight, factors.norm_weight_terms),
        calls.Sum(tensors.norm_bias, factors.norm_bias_terms),
        [None] * len(tensors.operands),
    ).flat()


class _Encoder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: Stack, seed: Tensor | None, *inputs: Any) -> Tensor:
        pieces, flat = inputs[: len(stack.pieces)], inputs[len(stack.pieces) :]
        output, *saved = forward_op(pieces, flat, str(stack), seed, True, is_dynamic(_batch(pieces)))
        ctx.stack, ctx.shapes, ctx.count = stack, [x.shape for x in pieces], len(flat)
        ctx.dtypes = [None if x is None else x.dtype for x in flat]
        # The backward pass reads no bias, and saving one would cost a copy of it.
        read = (
            x._replace(inner_biases=[None] * len(x.inner), outer_bias=None, norm_bias=None) for x in stack.tensors(flat)
        )
        ctx.save_for_backward(seed, *(x for each in read for x in each.flat()), *saved)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
        stack, (seed, *kept) = ctx.stack, ctx.saved_tensors
        size = ctx.count // stack.layers
        flat, needed = kept[: ctx.count], ctx.needs_input_grad[2 + len(stack.pieces) :]
        saved, per_layer = kept[ctx.count :], (len(kept) - ctx.count) // stack.layers
        few = size_hint(grad.shape[0]) * stack.tokens <= _FEW_ROWS
        count, pieces, grads = stack.layers if few else 1, [grad], list[Tensor | None]([None] * ctx.count)
        for start in reversed(range(0, stack.layers, count)):
            stop = start + count
            part = stack._replace(layers=count, skipped=start, picked=stack.picked if stop == stack.layers else None)
            part = part._replace(pieces=((stack.tokens, "float32"),)) if start else part
            inputs = flat[start * size : stop * size], saved[start * per_layer : stop * per_layer]
            results = backward_op(pieces[0], *inputs, str(part), seed, is_dynamic(grad.shape[0]))
            pieces, factors = results[: len(part.pieces)], part.factors(results[len(part.pieces) :])
            each = zip(part.all_sublayers, part.tensors(inputs[0]), part.saved(inputs[1]), factors, strict=True)
            sums = dict(enumerate((x for sublayer in each for x in _sums(*sublayer)), start * size))
            for first in range(start * size, stop * size, size):  # a launch for each layer, so that one kernel serves
                wanted = {i: x for i in range(first, first + size) if needed[i] and (x := sums[i])}
                typed = [x if x.right is not None else x._replace(like=ctx.dtypes[i]) for i, x in wanted.items()]
                for i, total in zip(wanted, calls.sums(stack.precision, typed), strict=True):
                    grads[i] = total
        return None, None, *map(Tensor.sum_to_size, pieces, ctx.shapes), *grads


def _alike(stack: Stack, flat: _Flat) -> list[Tensor | None]:
    """The kernels take contiguous vectors, and weights with the same strides in every layer."""
    size, result, start = len(flat) // stack.layers, list(flat), 0
    for kind in stack.sublayers:
        for columns in (range(PARTS), *([j] for j in range(PARTS, 2 * PARTS + 4))):
            places = range(start, len(flat), size)
            group = {i + j: x for i in places for j in columns if (x := flat[i + j]) is not None}
            if any(x.dim() == 1 or x.stride() != next(iter(group.values())).stride() for x in group.values()):
                for i, x in group.items():
                    result[i] = x.contiguous()
        start += kind.tensors
    return result


def _encoder(pieces: Sequence[Tensor], flat: _Flat, text: str, seed: Tensor | None = None) -> Tensor:
    stack = Stack.parse(text)
    flat = _alike(stack, flat)
    if needs_grad(*_present([pieces, flat])):
        return _Encoder.apply(stack, seed, *pieces, *flat)
    return forward_op(pieces, flat, text, seed, False, is_dynamic(_batch(pieces)))[0]


# The scores' operands and the rotation's tables get no gradient.
encoder = composite_op(
    "attention_encoder(Tensor[] pieces, Tensor?[] tensors, str stack, Tensor? seed=None) -> Tensor", _encoder
)
