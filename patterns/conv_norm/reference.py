"""The ops in plain PyTorch, for devices other than CUDA. They compute in float32, as the kernels do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_backend.pattern import Expression, vjp

from .stage import Norm, Stage

_PIXELS = (2, 3)


def _spread(values: Tensor | None, x: Tensor, otherwise: float) -> Tensor:
    """Values for each channel, or for each group of each sample, in a shape that broadcasts to x's."""
    if values is None:
        return x.new_full((), otherwise, dtype=torch.float32)
    return values.float().repeat_interleave(x.shape[1] // values.shape[-1], -1)[..., None, None]


def _normalised(stage: Stage, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """With the reciprocal of the deviation."""
    rstd = _spread(None if norm.variance is None else (norm.variance.float() + stage.eps).rsqrt(), x, 1)
    return (x.float() - (_spread(norm.mean, x, 0) - _spread(norm.bias, x, 0))) * rstd, rstd


def _affine(normalised: Tensor, norm: Norm) -> Tensor:
    return normalised * _spread(norm.weight, normalised, 1) + _spread(norm.shift, normalised, 0)


def _pool(stage: Stage, x: Tensor) -> Tensor:
    pool = F.max_pool2d if stage.pool == "max" else F.avg_pool2d
    return pool(x, stage.window, ceil_mode=stage.ceil_mode)


def _choices(stage: Stage, keys: Tensor) -> Tensor:
    return F.max_pool2d(keys, stage.window, ceil_mode=stage.ceil_mode, return_indices=True)[1]


def _group_sums(stage: Stage, x: Tensor) -> Tensor:
    return x.unflatten(1, (stage.groups, -1)).sum((2, 3, 4)) if stage.norm == "group" else x.sum((0, *_PIXELS))


def statistics(stage: Stage, x: Tensor, norm: Norm, *running: Tensor | None) -> list[Tensor]:
    biased, count = x.double() + _spread(norm.bias, x, 0), stage.count(x)
    mean = _group_sums(stage, biased) / count
    squares = _group_sums(stage, (biased - _spread(mean, x, 0)).square())
    results = [mean, squares / count]
    for old, new in zip(running, (mean, squares / (count - 1)), strict=False):
        if old is not None and stage.momentum is not None:
            old.copy_((1 - stage.momentum) * old.double() + stage.momentum * new)
    if stage.is_monotone:
        sign = _spread(norm.weight, x, 1).sign()
        keys, choices = x * sign, _choices(stage, x * sign)
        picked = torch.where(keys.isnan(), keys, x).flatten(2).gather(2, choices.flatten(2))
        results.append(picked.view(choices.shape))
    return results


def forward(stage: Stage, x: Tensor, norm: Norm) -> Tensor:
    (activated,) = stage.before(_affine(_normalised(stage, x, norm)[0], norm))
    return stage.after(_pool(stage, activated))[0].to(stage.dtype)


def group(stage: Stage, following: Stage, x: Tensor, norm: Norm, group_norm: Norm) -> list[Tensor]:
    middle = forward(stage, x, norm)
    mean, variance = (each.float() for each in statistics(following, middle, Norm()))
    return [forward(following, middle, group_norm._replace(mean=mean, variance=variance)), mean, variance, middle]


def _pull_back(stage: Stage, grad: Tensor, z: Tensor, keys: Tensor) -> Tensor:
    def through(activation: Expression, value: Tensor, its_grad: Tensor) -> Tensor:
        return vjp(activation)(value, its_grad)[0]

    (activated,) = stage.before(z)
    grad = through(stage.after, _pool(stage, activated), grad.float())
    window, aten = stage.window, torch.ops.aten
    if stage.pool == "max":
        choices = _choices(stage, keys if stage.is_monotone else activated)
        grad = aten.max_pool2d_with_indices_backward(grad, z, window, window, 0, 1, stage.ceil_mode, choices)
    else:
        grad = aten.avg_pool2d_backward(grad, z, window, window, 0, stage.ceil_mode, True, None)
    return through(stage.before, z, grad)


def backward(stage: Stage, grad: Tensor, x: Tensor, norm: Norm, totals: Tensor | None, writes: bool) -> list[Tensor]:
    """Gives x's gradient if it `writes`, and else the totals. Those of the bias, the weight and the shift follow."""
    (normalised, rstd), weight = _normalised(stage, x, norm), _spread(norm.weight, x, 1)
    dz = _pull_back(stage, grad, _affine(normalised, norm), x.float() * weight.sign())
    grad_shift, grad_weight = dz.sum((0, *_PIXELS)), (dz * normalised).sum((0, *_PIXELS))
    if not writes:
        totals = torch.stack([_group_sums(stage, weight * dz), _group_sums(stage, weight * dz * normalised)], -1)
        return [totals, 0 * (grad_shift + grad_weight), grad_weight, grad_shift]
    dx = weight * dz
    if totals is not None:
        first, second = (_spread(total / stage.count(x), x, 0) for total in totals.unbind(-1))
        dx = dx - first - normalised * second
    return [dx * rstd, (dx * rstd).sum((0, *_PIXELS)), grad_weight, grad_shift]
