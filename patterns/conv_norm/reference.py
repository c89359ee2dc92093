"""The ops in plain PyTorch, for devices other than CUDA. They compute in float32, as the kernels do."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_backend.pattern import vjp

from .stage import Incoming, Norm, Operands, Stage


def _spread(values: Tensor | None, x: Tensor, otherwise: float) -> Tensor:
    """Values for each channel, or for each group of each sample, in a shape that broadcasts to x's."""
    if values is None:
        return x.new_full((), otherwise, dtype=torch.float32)
    spread = values.float().repeat_interleave(x.shape[1] // values.shape[-1], -1)
    return spread.view(*spread.shape, *[1] * (x.dim() - 2))


def _normalised(stage: Stage, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """With the reciprocal of the deviation."""
    rstd = _spread(None if norm.variance is None else (norm.variance.float() + stage.eps).rsqrt(), x, 1)
    return (x.float() - (_spread(norm.mean, x, 0) - _spread(norm.input_bias, x, 0))) * rstd, rstd


def _affine(normalised: Tensor, norm: Norm) -> Tensor:
    return normalised * _spread(norm.weight, normalised, 1) + _spread(norm.bias, normalised, 0)


def _operands(operands: Operands, x: Tensor) -> tuple[Tensor, Tensor]:
    residual = _spread(None, x, 0) if operands.residual is None else operands.residual.float()
    return residual, _spread(operands.slope, x, 0)


def _geometry(stage: Stage, x: Tensor) -> tuple[Any, Any, Any]:
    """The pool's window, stride and padding."""
    window = stage.window_in(x)
    return (window, stage.stride, stage.padding) if stage.slides else (window, window, [0] * len(window))


def _pool(stage: Stage, x: Tensor) -> Tensor:
    if not stage.pools:
        return x
    if stage.pool == "max":
        return _pick(x, _choices(stage, x))
    return (F.avg_pool3d if x.dim() == 5 else F.avg_pool2d)(
        x, *_geometry(stage, x), stage.ceil_mode, stage.counts_padding
    )


def _choices(stage: Stage, keys: Tensor) -> Tensor:
    """The place of each window's largest key in its image."""
    pool = F.max_pool3d if keys.dim() == 5 else F.max_pool2d
    return pool(keys.contiguous(), *_geometry(stage, keys), ceil_mode=stage.ceil_mode, return_indices=True)[1]


def _pick(x: Tensor, choices: Tensor) -> Tensor:
    return x.flatten(2).gather(2, choices.flatten(2)).view(choices.shape)


def _places_in_windows(stage: Stage, x: Tensor) -> Tensor:
    choices = _choices(stage, x)
    top, left = (
        torch.arange(n, device=x.device) * stride - padding
        for n, stride, padding in zip(choices.shape[2:], stage.stride, stage.padding, strict=True)
    )
    return (choices // x.shape[3] - top[:, None]) * stage.window[1] + choices % x.shape[3] - left


def _channel_sums(x: Tensor) -> Tensor:
    return x.flatten(2).sum((0, 2))


def _group_sums(stage: Stage, x: Tensor) -> Tensor:
    return x.unflatten(1, (stage.groups, -1)).flatten(2).sum(2) if stage.norm == "group" else _channel_sums(x)


def statistics(stage: Stage, x: Tensor, norm: Norm, *running: Tensor | None) -> list[Tensor]:
    biased, count = x.double() + _spread(norm.input_bias, x, 0), stage.count(x)
    mean = _group_sums(stage, biased) / count
    squares = _group_sums(stage, (biased - _spread(mean, x, 0)).square())
    results = [mean, squares / count]
    for old, new in zip(running, (mean, squares / (count - 1)), strict=False):
        if old is not None and stage.momentum is not None:
            old.copy_((1 - stage.momentum) * old.double() + stage.momentum * new)
    if stage.is_monotone:
        sign = _spread(norm.weight, x, 1).sign()
        keys = x * sign
        return [*results, _pick(torch.where(keys.isnan(), keys, x), _choices(stage, keys))]
    return [*results, x.new_empty(0)]


def forward(stage: Stage, x: Tensor, norm: Norm, operands: Operands) -> list[Tensor]:
    (activated,) = stage.full_before(_affine(_normalised(stage, x, norm)[0], norm), *_operands(operands, x))
    result = stage.after(_pool(stage, activated))[0].to(stage.dtype)
    return [result, _places_in_windows(stage, activated) if stage.chooses else activated]


def group(stage: Stage, following: Stage, x: Tensor, norm: Norm, group_norm: Norm) -> list[Tensor]:
    middle = forward(stage, x, norm, Operands())[0]
    mean, variance = (each.float() for each in statistics(following, middle, Norm())[:2])
    result = forward(following, middle, group_norm._replace(mean=mean, variance=variance), Operands())[0]
    return [result, mean, variance, middle]


def _unpool(stage: Stage, grad: Tensor, keys: Tensor) -> Tensor:
    """The gradient of the pool's input."""
    if not stage.pools:
        return grad
    if stage.pool == "max":
        zeros = grad.new_zeros(keys.shape).flatten(2)
        return zeros.scatter_add(2, _choices(stage, keys).flatten(2), grad.flatten(2)).view(keys.shape)
    unpool = torch.ops.aten.avg_pool3d_backward if keys.dim() == 5 else torch.ops.aten.avg_pool2d_backward
    return unpool(grad, keys, *_geometry(stage, keys), stage.ceil_mode, stage.counts_padding, None)


def _pull_back(stage: Stage, incoming: Incoming, z: Tensor, operands: Operands, keys: Tensor) -> tuple[Tensor, ...]:
    """The gradients of z, the residual and the slope, for each element."""
    inputs = z, *_operands(operands, z)
    (activated,) = stage.full_before(*inputs)
    grad = vjp(stage.after)(_pool(stage, activated), incoming.grad.float())[0]
    grad = _unpool(stage, grad, keys if stage.is_monotone else activated)
    return vjp(stage.full_before)(*inputs, grad if incoming.grad_skip is None else grad + incoming.grad_skip)[:3]


def backward(
    stage: Stage,
    x: Tensor,
    norm: Norm,
    operands: Operands,
    incoming: Incoming,
    totals: Tensor | None,
    writes: bool,
    sums: bool,
) -> list[Tensor]:
    """Gives x's gradient if it `writes`, and else the totals. Those of the parameters follow, then the residual's."""
    (normalised, rstd), weight = _normalised(stage, x, norm), _spread(norm.weight, x, 1)
    dz, grad_residual, dslope = _pull_back(
        stage, incoming, _affine(normalised, norm), operands, x.float() * weight.sign()
    )
    grads = [_channel_sums(each) for each in (dz * normalised, dz, dslope)[: 2 + (operands.slope is not None)]]
    if not writes:
        totals = torch.stack([_group_sums(stage, weight * dz), _group_sums(stage, weight * dz * normalised)], -1)
        return [totals, 0 * (grads[0] + grads[1]), *grads, grad_residual]
    dx = weight * dz
    if totals is not None:
        first, second = (_spread(total / stage.count(x), x, 0) for total in totals.unbind(-1))
        dx = dx - first - normalised * second
    dx = dx * rstd
    grad_input_bias = dx.flatten(2).sum(2) if norm.by_sample else _channel_sums(dx)
    return [dx, *([grad_input_bias, *grads] if sums else []), grad_residual]
