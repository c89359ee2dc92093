"""The ops that the rewrite calls. They take images through the stages, forward and backward, with the kernel ops."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import composite_op, size_hint

from ..common.tensors import needs_grad
from .convolve import convolve_op
from .ops import backward_op, forward_op, group_op, statistics_op, totals_op
from .stage import IDENTITY, Incoming, Norm, Operands, Stage, channels_last_format, from_text, to_text

_NORM_SIZE = len(Norm._fields)
_STAGE_SIZE = _NORM_SIZE + len(Operands._fields)


def _split(tensors: Sequence[Any]) -> tuple[Norm, Operands]:
    return Norm(*tensors[:_NORM_SIZE]), Operands(*tensors[_NORM_SIZE:])


def _chunks(items: Sequence[Any], count: int) -> list[Sequence[Any]]:
    size = len(items) // count
    return [items[i * size : (i + 1) * size] for i in range(count)]


class _Saved(NamedTuple):
    """What a stage's backward pass reads."""

    x: Tensor
    extremes: Tensor | None
    choices: Tensor | None
    norm: Norm
    operands: Operands

    def pooled(self, stage: Stage) -> tuple[Stage, Tensor]:
        """A stage and an input that give the same result, from fewer bytes if that can be done."""
        return (stage, self.x) if self.extremes is None else (stage.unpooled(), self.extremes)


def _track(stage: Stage, x: Tensor, mean: Tensor, variance: Tensor, buffers: Iterator[Tensor]) -> None:
    """An instance norm's running statistics follow the average over the samples."""
    if stage.norm == "group" and stage.momentum is not None:
        count = stage.count(x)
        for new in (mean.mean(0), variance.mean(0) * count / (count - 1)):
            old = next(buffers)
            old.copy_((1 - stage.momentum) * old.float() + stage.momentum * new)


def _with_statistics(
    stage: Stage, x: Tensor, norm: Norm, buffers: Iterator[Tensor], keep: bool
) -> tuple[Norm, Tensor | None]:
    """The norm with its mean and variance, and any extremes."""
    if stage.norm == "given":
        return norm, None
    updates = stage.norm == "batch" and stage.momentum is not None
    ordered = keep or torch.are_deterministic_algorithms_enabled()
    text = to_text([replace(stage, ordered=ordered, momentum=stage.momentum if updates else None)])
    mean, variance, picked = statistics_op(
        x, *norm, text, *((next(buffers), next(buffers)) if updates else (None, None))
    )
    _track(stage, x, mean, variance, buffers)
    return norm._replace(mean=mean, variance=variance), picked if stage.is_monotone else None


def _forward(
    stages: Sequence[Stage],
    channels_last: bool,
    running: Sequence[Tensor],
    x: Tensor,
    tensors: Sequence[Tensor | None],
    keep: bool,
) -> tuple[list[Tensor], list[_Saved]]:
    """Gives the skips and then the result. What is saved is whole only with `keep`."""
    pending = [(stage, *_split(its)) for stage, its in zip(stages, _chunks(tensors, len(stages)), strict=True)]
    skips, saved, buffers = list[Tensor](), list[_Saved](), iter(running)
    while pending:
        if alone := pending[0][0].is_unpooled_group:
            stage = Stage(torch.float32, tuned_samples=stages[0].tuned_samples)
            norm, operands, source = Norm(pending[0][1].input_bias), Operands(), x
        else:
            stage, norm, operands = pending.pop(0)
            norm, extremes = _with_statistics(stage, x, norm, buffers, keep)
            saved.append(_Saved(x, extremes, None, norm, operands))
            stage, source = saved[-1].pooled(stage)

        if pending and pending[0][0].is_unpooled_group and stage.is_simple:
            following, its_norm, _ = pending.pop(0)
            options = channels_last or bool(pending), keep and not alone
            y, mean, variance, *kept = group_op(source, *norm, to_text([stage, following]), *its_norm[3:], *options)
            _track(following, y, mean, variance, buffers)
            its_norm = its_norm._replace(mean=mean, variance=variance)
            saved.append(_Saved(next(iter(kept), x), None, None, its_norm, Operands()))
            x = y
        else:
            x, *side = forward_op(source, *norm, to_text([stage]), *operands, channels_last or bool(pending), keep)
            if stage.skip is not None:
                skips += side
            elif side:
                saved[-1] = saved[-1]._replace(choices=side[0])
    return [*skips, x], saved


def _channels_last(x: Tensor) -> Tensor:
    """A slice of the channels will do. Both passes would otherwise make the copy, and Inductor may fold this one."""
    return x if size_hint(x.stride(1)) == 1 else x.contiguous(memory_format=channels_last_format(x))


def _backward(
    stage: Stage, saved: _Saved, incoming: Incoming, wanted: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradients of a stage's input, and of those among its tensors that are `wanted`."""
    x, norm, operands = saved.x, saved.norm, saved.operands
    wanted_norm, wanted_operands = _split(wanted)
    channels_last = stage.pools or size_hint(x.stride(1)) == 1
    if stage.norm == "given":
        sums = any(wanted_norm) or bool(wanted_operands.slope)
        grad, *grads = backward_op(x, *norm, to_text([stage]), *operands, *incoming, None, sums, channels_last)
    else:
        pooled, source = saved.pooled(stage)
        totals, *grads = totals_op(source, *norm, to_text([pooled]), *operands, *incoming)
        rest, its_operands = stage, operands
        if operands.residual is not None and stage.adds_residual and grads[-1].dtype in (x.dtype, torch.float32):
            # The first pass has written the gradient of the norm's result, which saves the second a tensor.
            rest, its_operands, incoming = replace(stage, before=IDENTITY), Operands(), Incoming(grads[-1])
        sums = stage.norm == "group" and bool(wanted_norm.input_bias)
        grad, *summed = backward_op(x, *norm, to_text([rest]), *its_operands, *incoming, totals, sums, channels_last)
        grads[0] = next(iter(summed), grads[0])
    residual = None if operands.residual is None else grads.pop()
    input_bias, weight, bias, slope = [*grads, *[None] * 4][:4]
    found = *Norm(input_bias, None, None, weight, bias), *Operands(residual, slope)
    return grad, [each if needed else None for each, needed in zip(found, wanted, strict=True)]


class _ConvNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stages: Sequence[Stage],
        channels_last: bool,
        running: Sequence[Tensor],
        x: Tensor,
        *tensors: Tensor | None,
    ) -> tuple[Tensor, ...]:
        results, saved = _forward(stages, channels_last, running, x, tensors, keep=True)
        ctx.stages = stages
        ctx.save_for_backward(*(tensor for each in saved for tensor in (*each[:3], *each.norm, *each.operands)))
        return tuple(results)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *result_grads: Tensor) -> Sequence[Tensor | None]:
        *of_skips, grad = result_grads
        count, grads = len(ctx.stages), list[Any]()
        each_stage = zip(
            ctx.stages, _chunks(ctx.saved_tensors, count), _chunks(ctx.needs_input_grad[4:], count), strict=True
        )
        for stage, (x, extremes, choices, *tensors), wanted in reversed(list(each_stage)):
            grad_skip = None if stage.skip is None else _channels_last(of_skips.pop())
            incoming = Incoming(_channels_last(grad) if stage.slides else grad, grad_skip, choices)
            grad, its_grads = _backward(stage, _Saved(x, extremes, choices, *_split(tensors)), incoming, wanted)
            grads[:0] = its_grads
        return None, None, None, grad, *grads


def _conv_norm(
    x: Tensor, tensors: Sequence[Tensor | None], running: Sequence[Tensor], text: str, channels_last: bool
) -> list[Tensor]:
    if needs_grad(x, *tensors):
        return list(_ConvNorm.apply(from_text(text), channels_last, running, x, *tensors))
    return _forward(from_text(text), channels_last, running, x, tensors, keep=False)[0]


def _convolving(
    x: Tensor,
    filters: Tensor,
    convolution: str,
    tensors: Sequence[Tensor | None],
    running: Sequence[Tensor],
    text: str,
    channels_last: bool,
) -> list[Tensor]:
    first, *rest = from_text(text)
    (norm, operands), later = _split(tensors[:_STAGE_SIZE]), tensors[_STAGE_SIZE:]
    tracked, running = ((None, None), running) if first.momentum is None else (running[:2], running[2:])
    options = convolution, to_text([first]), channels_last or bool(rest)
    mean, variance, x = convolve_op(x, filters, *options, *norm, *tracked)
    if first.norm == "batch":
        rest = [replace(first.unpooled(), norm="given", momentum=None), *rest]
        later = [*norm._replace(mean=mean, variance=variance), *operands, *later]
    return _forward(rest, channels_last, running, x, later, keep=False)[0] if rest else [x]


# `tensors` are those of each stage's `Norm` and `Operands`; only the first may have an input bias. `running` has a mean
# and a variance for each stage with a momentum. Gives the skips, which are channels-last, and then the result.
conv_norm = composite_op(
    "conv_norm(Tensor x, Tensor?[] tensors, Tensor(a!)[] running, str stages, bool channels_last) -> Tensor[]",
    _conv_norm,
)

# The same after a convolution, with no derivative.
convolving = composite_op(
    "conv_norm_convolving(Tensor x, Tensor filters, str convolution, Tensor?[] tensors, Tensor(a!)[] running, "
    "str stages, bool channels_last) -> Tensor[]",
    _convolving,
)
