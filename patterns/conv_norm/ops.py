"""The kernel ops. Each takes images, the tensors of a `Norm`, and one or two stages as text."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Gpu, Launch, kernel_op

from . import plan, reference
from .stage import MAX_WINDOW, Norm, Stage, from_text

_COMMON = "Tensor x, Tensor? bias, Tensor? mean, Tensor? variance, Tensor? weight, Tensor? shift, str stages"

_Outputs = Sequence[Tensor]

PLANS: dict[str, Callable[..., Any]] = {}


def _define(
    name: str,
    more: str,
    empty: Callable[..., _Outputs],
    compute: Callable[..., _Outputs],
    launches: Callable[..., Any],
    returns: str = "Tensor[]",
) -> Any:
    """The three functions take the stages, x and the norm, and then the op's further arguments."""

    def unpack(x: Tensor, *arguments: Any) -> tuple[Any, ...]:
        return *from_text(arguments[5]), x, Norm(*arguments[:5]), *arguments[6:]

    def fake(*arguments: Any) -> _Outputs:
        _check(from_text(arguments[6])[0], arguments[0], Norm(*arguments[1:6]))
        return empty(*unpack(*arguments))

    def filled(*arguments: Any) -> _Outputs:
        outputs = fake(*arguments)
        for output, values in zip(outputs, compute(*unpack(*arguments)), strict=False):
            output.copy_(values)
        return outputs

    def planned(gpu: Gpu, outputs: _Outputs, x: Tensor, *arguments: Any) -> list[Launch]:
        x, copying = plan.channels_last(gpu, x)
        return [*copying, *launches(gpu, outputs, *unpack(x, *arguments))]

    PLANS[name] = planned
    return kernel_op(f"conv_norm_{name}({_COMMON}{more}) -> {returns}", fake=fake, reference=filled, plan=planned)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"fusion::conv_norm: {problem}")


def _check_each(tensors: Sequence[Tensor | None], shape: Sequence[int], name: str) -> None:
    for x in (x for x in tensors if x is not None):
        _require(x.dtype in CUDA_TYPES, f"there is no kernel for {x.dtype}")
        _require(x.shape == tuple(shape), f"{name} must have the shape {list(shape)}")


def _check(stage: Stage, x: Tensor, norm: Norm) -> None:
    _require(x.dim() == 4 and x.dtype in CUDA_TYPES, "x must be a batch of images in float32, float16 or bfloat16")
    _require(0 < math.prod(stage.window) <= MAX_WINDOW, f"a window has 1 to {MAX_WINDOW} pixels")
    _require(all(n > 0 for n in stage.pooled_shape(x)), "the result would be empty")
    _require(stage.norm != "group" or x.shape[1] % stage.groups == 0, "the groups must divide the channels")
    _check_each([norm.bias, norm.weight, norm.shift], x.shape[1:2], "a parameter")
    _check_each([norm.mean, norm.variance], stage.statistics_shape(x), "a statistic")


def _images(x: Tensor, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = True) -> Tensor:
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=x.device, memory_format=memory_format)


def _statistics(stage: Stage, x: Tensor) -> list[Tensor]:
    return [x.new_empty(stage.statistics_shape(x), dtype=torch.float32) for _ in range(2)]


def _parameter_grads(x: Tensor, norm: Norm) -> list[Tensor]:
    return [
        x.new_empty(x.shape[1], dtype=x.dtype if p is None else p.dtype) for p in (norm.bias, norm.weight, norm.shift)
    ]


def _empty_statistics(stage: Stage, x: Tensor, norm: Norm, *running: Tensor | None) -> _Outputs:
    _require(all((each is None) == (stage.momentum is None) for each in running), "running statistics need a momentum")
    _check_each(running, stage.statistics_shape(x), "a running statistic")
    return *_statistics(stage, x), _images(x, stage.pooled_shape(x), x.dtype) if stage.is_monotone else x.new_empty(0)


# Gives the mean, the variance, and each window's extreme if the stage is monotone.
statistics_op = _define(
    "statistics",
    ", Tensor(a!)? running_mean, Tensor(b!)? running_variance",
    _empty_statistics,
    reference.statistics,
    plan.statistics,
    "(Tensor, Tensor, Tensor)",  # AOTAutograd takes no list from an op that writes
)

forward_op = _define(
    "forward",
    ", bool channels_last",
    lambda stage, x, norm, channels_last: [_images(x, stage.pooled_shape(x), stage.dtype, channels_last)],
    lambda stage, x, norm, _: [reference.forward(stage, x, norm)],
    lambda gpu, outputs, stage, x, norm, _: plan.forward(gpu, outputs[0], stage, x, norm),
)


def _empty_group(
    stage: Stage,
    following: Stage,
    x: Tensor,
    norm: Norm,
    weight: Tensor | None,
    shift: Tensor | None,
    channels_last: bool,
    keep: bool,
) -> list[Tensor]:
    _require(following.is_unpooled_group, "the second stage must be a group norm with no pool")
    _check(following, x, Norm(weight=weight, shift=shift))
    shape = stage.pooled_shape(x)
    kept = [_images(x, shape, stage.dtype)] if keep else []
    return [_images(x, shape, following.dtype, channels_last), *_statistics(following, x), *kept]


# Two stages, of which the second is a group norm. Gives its result, its mean and variance, and with `keep` its input.
group_op = _define(
    "group",
    ", Tensor? group_weight, Tensor? group_shift, bool channels_last, bool keep",
    _empty_group,
    lambda a, b, x, norm, weight, shift, *_: reference.group(a, b, x, norm, Norm(weight=weight, shift=shift)),
    lambda gpu, outputs, a, b, x, norm, weight, shift, *_: plan.group(
        gpu, outputs, a, b, x, norm, Norm(weight=weight, shift=shift)
    ),
)


def _empty_totals(stage: Stage, x: Tensor, norm: Norm, grad: Tensor) -> list[Tensor]:
    _check_each([grad], stage.pooled_shape(x), "the gradient")
    return [x.new_empty((*stage.statistics_shape(x), 2), dtype=torch.float32), *_parameter_grads(x, norm)]


# The first backward pass where the statistics come from x. Gives the totals for the second, and the gradients of the
# bias, the weight and the shift. That of the bias holds for a batch norm only.
totals_op = _define(
    "totals",
    ", Tensor grad",
    _empty_totals,
    lambda stage, x, norm, grad: reference.backward(stage, grad, x, norm, None, False),
    lambda gpu, outputs, stage, x, norm, grad: plan.backward(gpu, outputs, stage, grad, x, norm, None, False),
)


def _empty_backward(
    stage: Stage, x: Tensor, norm: Norm, grad: Tensor, totals: Tensor | None, sums: bool
) -> list[Tensor]:
    _check_each([grad], stage.pooled_shape(x), "the gradient")
    _check_each([totals], (*stage.statistics_shape(x), 2), "the totals")
    _require(totals is None or (totals.dtype == torch.float32 and totals.is_contiguous()), "the totals were changed")
    return [_images(x, x.shape, x.dtype), *(_parameter_grads(x, norm) if sums else [])]


# Gives x's gradient, and with `sums` those of the bias, the weight and the shift.
backward_op = _define(
    "backward",
    ", Tensor grad, Tensor? totals, bool sums",
    _empty_backward,
    lambda stage, x, norm, grad, totals, _: reference.backward(stage, grad, x, norm, totals, True),
    lambda gpu, outputs, stage, x, norm, grad, totals, _: plan.backward(
        gpu, outputs, stage, grad, x, norm, totals, True
    ),
)
