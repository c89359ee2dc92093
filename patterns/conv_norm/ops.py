"""The kernel ops. Each takes images, the tensors of a `Norm`, and one or two stages as text."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Gpu, Launch, kernel_op

from ..common.checks import requirement
from . import plan, reference
from .stage import IDENTITY, MAX_WINDOW, Incoming, Norm, Operands, Stage, channels_last_format, from_text

_COMMON = "Tensor x, Tensor? input_bias, Tensor? mean, Tensor? variance, Tensor? weight, Tensor? bias, str stages"
_OPERANDS = ", Tensor? residual, Tensor? slope"
_INCOMING = ", Tensor grad, Tensor? grad_skip, Tensor? choices"

_Outputs = Sequence[Tensor]

_require = requirement("conv_norm")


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
        check(from_text(arguments[6])[0], arguments[0], Norm(*arguments[1:6]))
        return empty(*unpack(*arguments))

    def computed(*arguments: Any) -> _Outputs:
        """A reference also gives the values of outputs that are not wanted."""
        return compute(*unpack(*arguments))[: len(fake(*arguments))]

    def planned(gpu: Gpu, outputs: _Outputs, x: Tensor, *arguments: Any) -> list[Launch]:
        stage = from_text(arguments[5])[0]
        x, copying = plan.channels_last(gpu, x, stage.tuned_samples) if stage.pools else (x, [])
        return [*copying, *launches(gpu, outputs, *unpack(x, *arguments))]

    return kernel_op(f"conv_norm_{name}({_COMMON}{more}) -> {returns}", fake=fake, reference=computed, plan=planned)


def _check_each(tensors: Sequence[Tensor | None], shape: Sequence[int], name: str) -> None:
    for x in (x for x in tensors if x is not None):
        _require(x.dtype in CUDA_TYPES, f"there is no kernel for {x.dtype}")
        _require(x.shape == tuple(shape), f"{name} must have the shape {list(shape)}")


def check(stage: Stage, x: Tensor, norm: Norm) -> None:
    _require(x.dim() in (4, 5) and x.dtype in CUDA_TYPES, "x must be a batch of images in float32, float16 or bfloat16")
    _require(0 < math.prod(stage.window) <= MAX_WINDOW, f"a window has 1 to {MAX_WINDOW} pixels")
    _require(len(stage.window) <= x.dim() - 2, "the window has more dimensions than the images")
    if stage.slides:
        _require(x.dim() == 4 and stage.after == IDENTITY and stage.skip is None, "such a stage cannot slide")
        _require(all(0 <= 2 * p <= k for p, k in zip(stage.padding, stage.window, strict=True)), "too much padding")
    _require(all(n > 0 for n in stage.pooled_shape(x)), "the result would be empty")
    _require(stage.norm != "group" or x.shape[1] % stage.groups == 0, "the groups must divide the channels")
    _check_each([norm.input_bias], x.shape[:2] if norm.by_sample else x.shape[1:2], "the bias")
    _check_each([norm.weight, norm.bias], x.shape[1:2], "a parameter")
    _check_each([norm.mean, norm.variance], stage.statistics_shape(x), "a statistic")


def _check_operands(stage: Stage, x: Tensor, norm: Norm, operands: Operands) -> None:
    given = {name for name, tensor in operands._asdict().items() if tensor is not None}
    _require(given == set(stage.before.inputs[1:]), "the activation reads other tensors than those given")
    _require(operands.residual is None or not stage.pools, "a stage with a residual has no pool")
    _require(stage.norm == "group" or not norm.by_sample, "only a group norm takes a bias for each sample")
    _check_each([operands.residual], x.shape, "the residual")
    _check_each([operands.slope], x.shape[1:2], "the slope")


def _images(x: Tensor, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = True) -> Tensor:
    memory_format = channels_last_format(x) if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=x.device, memory_format=memory_format)


def _statistics(stage: Stage, x: Tensor) -> list[Tensor]:
    return [x.new_empty(stage.statistics_shape(x), dtype=torch.float32) for _ in range(2)]


def _parameter_grads(x: Tensor, norm: Norm, operands: Operands, by_sample: bool = False) -> list[Tensor]:
    parameters = [norm.input_bias, norm.weight, norm.bias, *([] if operands.slope is None else [operands.slope])]
    shapes = [x.shape[0 if by_sample else 1 : 2], *[x.shape[1:2]] * 3]
    return [x.new_empty(n, dtype=x.dtype if p is None else p.dtype) for p, n in zip(parameters, shapes, strict=False)]


def _residual_grads(x: Tensor, operands: Operands) -> list[Tensor]:
    return [] if operands.residual is None else [_images(x, x.shape, operands.residual.dtype)]


def empty_statistics(stage: Stage, x: Tensor, norm: Norm, *running: Tensor | None) -> _Outputs:
    _require(all((each is None) == (stage.momentum is None) for each in running), "running statistics need a momentum")
    _check_each(running, stage.statistics_shape(x), "a running statistic")
    return *_statistics(stage, x), _images(x, stage.pooled_shape(x), x.dtype) if stage.is_monotone else x.new_empty(0)


# Gives the mean, the variance, and each window's extreme if the stage is monotone.
statistics_op = _define(
    "statistics",
    ", Tensor(a!)? running_mean, Tensor(b!)? running_variance",
    empty_statistics,
    reference.statistics,
    plan.statistics,
    "(Tensor, Tensor, Tensor)",  # AOTAutograd takes no list from an op that writes
)


def empty_forward(
    stage: Stage, x: Tensor, norm: Norm, residual: Tensor | None, slope: Tensor | None, channels_last: bool, keep: bool
) -> list[Tensor]:
    _check_operands(stage, x, norm, Operands(residual, slope))
    outputs = [_images(x, stage.pooled_shape(x), stage.dtype, channels_last)]
    if stage.skip is not None:
        outputs.append(_images(x, x.shape, stage.skip))
    if stage.chooses and keep:
        outputs.append(_images(x, stage.pooled_shape(x), torch.uint8))
    return outputs


# Gives the stage's result, and then its skip, or with `keep` its choices, if it has those.
forward_op = _define(
    "forward",
    f"{_OPERANDS}, bool channels_last, bool keep",
    empty_forward,
    lambda stage, x, norm, *more: reference.forward(stage, x, norm, Operands(*more[:2])),
    lambda gpu, outputs, stage, x, norm, *more: plan.forward(gpu, outputs, stage, x, norm, Operands(*more[:2])),
)


def _empty_group(
    stage: Stage,
    following: Stage,
    x: Tensor,
    norm: Norm,
    weight: Tensor | None,
    bias: Tensor | None,
    channels_last: bool,
    keep: bool,
) -> list[Tensor]:
    _require(following.is_unpooled_group, "the second stage must be a group norm with no pool")
    _require(stage.is_simple, "the first stage must have one input and one result")
    check(following, x, Norm(weight=weight, bias=bias))
    shape = stage.pooled_shape(x)
    kept = [_images(x, shape, stage.dtype)] if keep else []
    return [_images(x, shape, following.dtype, channels_last), *_statistics(following, x), *kept]


# Two stages, of which the second is a group norm. Gives its result, its mean and variance, and with `keep` its input.
group_op = _define(
    "group",
    ", Tensor? group_weight, Tensor? group_shift, bool channels_last, bool keep",
    _empty_group,
    lambda a, b, x, norm, weight, bias, *_: reference.group(a, b, x, norm, Norm(weight=weight, bias=bias)),
    lambda gpu, outputs, a, b, x, norm, weight, bias, *_: plan.group(
        gpu, outputs, a, b, x, norm, Norm(weight=weight, bias=bias)
    ),
)


def _split(more: Sequence[Any]) -> tuple[Operands, Incoming]:
    """The further arguments that both backward ops begin with."""
    return Operands(*more[:2]), Incoming(*more[2:5])


def _check_backward(stage: Stage, x: Tensor, norm: Norm, operands: Operands, incoming: Incoming) -> None:
    grad, grad_skip, choices = incoming
    _check_operands(stage, x, norm, operands)
    _check_each([grad], stage.pooled_shape(x), "the gradient")
    _check_each([grad_skip], x.shape, "the skip's gradient")
    _require((grad_skip is None) == (stage.skip is None), "a stage takes a skip's gradient if it has a skip")
    _require((choices is not None) == stage.chooses, "a stage takes choices if it has a sliding max pool")
    _require(choices is None or (choices.dtype, choices.shape) == (torch.uint8, grad.shape), "the choices were changed")


def _empty_totals(stage: Stage, x: Tensor, norm: Norm, *more: Any) -> list[Tensor]:
    operands, incoming = _split(more)
    _check_backward(stage, x, norm, operands, incoming)
    totals = x.new_empty((*stage.statistics_shape(x), 2), dtype=torch.float32)
    return [totals, *_parameter_grads(x, norm, operands), *_residual_grads(x, operands)]


# The first backward pass where the statistics come from x. Gives the totals for the second, and the gradients of the
# input bias, the weight, the bias, any slope and any residual. The first holds for a batch norm only.
totals_op = _define(
    "totals",
    _OPERANDS + _INCOMING,
    _empty_totals,
    lambda stage, x, norm, *more: reference.backward(stage, x, norm, *_split(more), None, False, True),
    lambda gpu, outputs, stage, x, norm, *more: plan.backward(gpu, outputs, stage, x, norm, *_split(more), None, False),
)


def _empty_backward(stage: Stage, x: Tensor, norm: Norm, *more: Any) -> list[Tensor]:
    (operands, incoming), (totals, sums, channels_last) = _split(more), more[5:]
    _check_backward(stage, x, norm, operands, incoming)
    _check_each([totals], (*stage.statistics_shape(x), 2), "the totals")
    _require(totals is None or (totals.dtype == torch.float32 and totals.is_contiguous()), "the totals were changed")
    _require(channels_last or not stage.pools, "the gradient of a pool's input is channels-last")
    return [
        _images(x, x.shape, x.dtype, channels_last),
        *(_parameter_grads(x, norm, operands, norm.by_sample) if sums else []),
        *(_residual_grads(x, operands) if totals is None else []),
    ]


# Gives x's gradient. With `sums` those of the input bias, the weight, the bias and any slope follow, and without
# `totals` that of any residual.
backward_op = _define(
    "backward",
    f"{_OPERANDS}{_INCOMING}, Tensor? totals, bool sums, bool channels_last",
    _empty_backward,
    lambda stage, x, norm, *more: reference.backward(stage, x, norm, *_split(more), more[5], True, more[6]),
    lambda gpu, outputs, stage, x, norm, *more: plan.backward(
        gpu, outputs, stage, x, norm, *_split(more), more[5], True
    ),
)
