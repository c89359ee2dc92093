"""`fusion::conv_norm`: takes a convolution's result through the stages, forward and backward, with the kernel ops."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import composite_op

from .ops import backward_op, forward_op, group_op, statistics_op, totals_op
from .stage import Norm, Stage, from_text, to_text

_NORM_SIZE = len(Norm._fields)


class _Saved(NamedTuple):
    """What a stage's backward pass reads."""

    x: Tensor
    extremes: Tensor | None
    norm: Norm

    def pooled(self, stage: Stage) -> tuple[Stage, Tensor]:
        """A stage and an input that give the same result, from fewer bytes if that can be done."""
        return (stage, self.x) if self.extremes is None else (stage.unpooled(), self.extremes)


def _forward(
    stages: Sequence[Stage],
    channels_last: bool,
    running: Sequence[Tensor],
    x: Tensor,
    tensors: Sequence[Tensor | None],
    keep: bool,
) -> tuple[Tensor, list[_Saved]]:
    """What is saved is whole only with `keep`."""
    norms = [Norm(*tensors[i : i + _NORM_SIZE]) for i in range(0, len(tensors), _NORM_SIZE)]
    pending, saved, buffers = list(zip(stages, norms, strict=True)), list[_Saved](), iter(running)
    while pending:
        if alone := pending[0][0].is_unpooled_group:
            stage, norm, source = Stage(torch.float32), Norm(pending[0][1].bias), x
        else:
            (stage, norm), extremes = pending.pop(0), None
            if stage.norm != "given":
                updated = (None, None) if stage.momentum is None else (next(buffers), next(buffers))
                text = to_text([replace(stage, ordered=keep or torch.are_deterministic_algorithms_enabled())])
                mean, variance, picked = statistics_op(x, *norm, text, *updated)
                norm, extremes = norm._replace(mean=mean, variance=variance), picked if stage.is_monotone else None
            saved.append(_Saved(x, extremes, norm))
            stage, source = saved[-1].pooled(stage)

        if pending and pending[0][0].is_unpooled_group:
            following, its_norm = pending.pop(0)
            options = channels_last or bool(pending), keep and not alone
            y, mean, variance, *kept = group_op(source, *norm, to_text([stage, following]), *its_norm[3:], *options)
            saved.append(_Saved(next(iter(kept), x), None, its_norm._replace(mean=mean, variance=variance)))
            x = y
        else:
            (x,) = forward_op(source, *norm, to_text([stage]), channels_last or bool(pending))
    return x, saved


def _backward(stage: Stage, saved: _Saved, grad: Tensor, wanted: Norm) -> tuple[Tensor, Norm]:
    """The gradients of a stage's input and parameters. `wanted` says which of those are needed."""
    totals, grads, sums = None, [None] * 3, any(wanted)
    if stage.norm != "given":
        pooled, source = saved.pooled(stage)
        totals, *grads = totals_op(source, *saved.norm, to_text([pooled]), grad)
        sums = stage.norm == "group" and bool(wanted.bias)
    grad, *summed = backward_op(saved.x, *saved.norm, to_text([stage]), grad, totals, sums)
    bias, weight, shift = summed or grads
    return grad, Norm(
        *(x if needed else None for x, needed in zip(Norm(bias, None, None, weight, shift), wanted, strict=True))
    )


class _ConvNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stages: Sequence[Stage],
        channels_last: bool,
        running: Sequence[Tensor],
        x: Tensor,
        *tensors: Tensor | None,
    ) -> Tensor:
        y, saved = _forward(stages, channels_last, running, x, tensors, keep=True)
        ctx.stages = stages
        ctx.save_for_backward(*(tensor for each in saved for tensor in (each.x, each.extremes, *each.norm)))
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
        tensors, wanted, grads = ctx.saved_tensors, ctx.needs_input_grad[4:], list[Tensor | None]()
        for i, stage in reversed(list(enumerate(ctx.stages))):
            x, extremes, *norm = tensors[i * (_NORM_SIZE + 2) :][: _NORM_SIZE + 2]
            its_wanted = Norm(*wanted[i * _NORM_SIZE :][:_NORM_SIZE])
            grad, its_grads = _backward(stage, _Saved(x, extremes, Norm(*norm)), grad, its_wanted)
            grads[:0] = its_grads
        return None, None, None, grad, *grads


def _conv_norm(
    x: Tensor, tensors: Sequence[Tensor | None], running: Sequence[Tensor], text: str, channels_last: bool
) -> Tensor:
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, *tensors)):
        return _ConvNorm.apply(from_text(text), channels_last, running, x, *tensors)
    return _forward(from_text(text), channels_last, running, x, tensors, keep=False)[0]


# `tensors` are those of each stage's `Norm`; only the first may have a bias. `running` has a mean and a variance for
# each stage with a momentum.
conv_norm = composite_op(
    "conv_norm(Tensor x, Tensor?[] tensors, Tensor(a!)[] running, str stages, bool channels_last) -> Tensor", _conv_norm
)
