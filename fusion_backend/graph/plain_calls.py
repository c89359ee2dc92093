"""Calls that, with the arguments that they are given, do less or need less than they seem to."""

import math
import operator
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..expression.functions import all_arguments
from ..torch_private import OpOverload, OpOverloadPacket
from . import sizes
from .trace import aten_name

aten = torch.ops.aten

TORCH_MODULES = {"_operator", "math", "torch", "torch.functional", "torch.nn.functional", *private.BINDING_MODULES}
_AUTOGRAD_METHODS = {"backward", "detach_", "requires_grad_"}
_VIEW_ATTRIBUTES = {"T", "mT", "H", "mH"}
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_FACTORIES = {
    aten.empty_like.default: aten.empty.memory_format,
    aten.new_empty.default: aten.empty.memory_format,
    aten.rand_like.default: aten.rand.default,
    aten.randn_like.default: aten.randn.default,
}


def is_defined_by_torch(node: fx.Node) -> bool:
    if node.op == "call_method":
        return node.target not in _AUTOGRAD_METHODS
    if node.op != "call_function":
        return False
    if node.target is getattr:
        return node.args[1] in _VIEW_ATTRIBUTES
    return (
        isinstance(node.target, OpOverload | OpOverloadPacket)
        or getattr(node.target, "__module__", None) in TORCH_MODULES
    )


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
    if target not in _FACTORIES or kwargs.get("pin_memory") or not has_plain_strides(result):
        return None
    return _FACTORIES[target], {"dtype": result.dtype, "device": result.device}


def has_plain_strides(x: Tensor) -> bool:
    """Whether they are those of a new contiguous tensor. Asking adds no guard."""
    return sizes.all_equal(x.stride(), [math.prod(x.shape[dim + 1 :]) for dim in range(x.dim())])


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


def is_slice_fill(target: Any, values: Sequence[Any]) -> bool:
    """Whether the call is such as `x[..., 0] = number`, whose trace would hold a tensor of that number."""
    if target is not operator.setitem:
        return False
    x, index, number = values
    entries = index if isinstance(index, tuple) else (index,)
    is_view = all(type(entry) in (int, slice, EllipsisType) for entry in entries)
    return is_view and isinstance(x, Tensor) and x.is_floating_point() and isinstance(number, int | float)


def with_ranges_as_tensors(target: Any, values: Sequence[Any]) -> Sequence[Any]:
    """The arguments for `x[arange(n), label]`, if the call is `x[range(n), label]`."""
    if target not in (operator.getitem, operator.setitem) or not isinstance(values[0], Tensor):
        return values
    x, index, *others = values
    if not (isinstance(index, tuple) and index and isinstance(rows := index[0], range)):
        return values
    return (x, (torch.arange(len(rows), device=x.device), *index[1:]), *others) if rows == range(len(rows)) else values


def _name(target: Any) -> str:
    """The name of an ATen op, which its in-place form shares."""
    return aten_name(target).removesuffix("_")
