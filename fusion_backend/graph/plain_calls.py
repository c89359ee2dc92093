"""Calls that, with the arguments that they are given, do less or need less than they seem to."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..expression.functions import all_arguments
from . import sizes
from .trace import aten_name

aten = torch.ops.aten

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_FACTORIES = {
    aten.empty_like.default: aten.empty.memory_format,
    aten.new_empty.default: aten.empty.memory_format,
    aten.rand_like.default: aten.rand.default,
    aten.randn_like.default: aten.randn.default,
}


def is_idle_dropout(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if _name(target) not in _DROPOUTS:
        return False
    _, probability, training = all_arguments(target, args, kwargs)
    return not training or (isinstance(probability, int | float) and probability == 0)


def as_leaky_relu(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, tuple[Any, ...]] | None:
    """The call that `rrelu` stands for in eval mode."""
    if _name(target) != "rrelu":
        return None
    x, lower, upper, training, _ = all_arguments(target, args, kwargs)
    if training or not all(isinstance(bound, int | float) for bound in (lower, upper)):
        return None
    op = aten.leaky_relu_.default if target is aten.rrelu_.default else aten.leaky_relu.default
    return op, (x, (lower + upper) / 2)


def as_factory(target: Any, result: Any, kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """For a call such as `randn_like`: the op that makes the same from a shape alone, and its keywords."""
    if target not in _FACTORIES or kwargs.get("pin_memory"):
        return None
    strides = [math.prod(result.shape[dim + 1 :]) for dim in range(result.dim())]
    if not sizes.all_equal(result.stride(), strides):
        return None
    return _FACTORIES[target], {"dtype": result.dtype, "device": result.device}


def is_masked_fill(target: Any, values: Sequence[Any]) -> bool:
    """Whether the call is `x[mask] = number`, with a mask of the tensor's shape."""
    if target is not operator.setitem:
        return False
    x, mask, number = values
    return (
        isinstance(x, Tensor)
        and isinstance(mask, Tensor)
        and isinstance(number, int | float)
        and x.is_floating_point()
        and (mask.dtype, mask.device) == (torch.bool, x.device)
        and sizes.all_equal(mask.shape, x.shape)
    )


def _name(target: Any) -> str:
    """The name of an ATen op, which its in-place form shares."""
    return aten_name(target).removesuffix("_")
