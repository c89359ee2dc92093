"""Writes some calls that only exist below autograd in those that a model would make, with the same gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ..expression.functions import all_arguments
from . import sizes
from .plain_calls import has_plain_strides
from .trace import MEAN, aten_name, aten_op

aten = torch.ops.aten

_PRODUCTS = ("addmm", "baddbmm", "bmm", "mm")


def recomposed(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The node's results, from proxies for its arguments, or None if it stays as it is."""
    rule, op = _RULES.get(aten_name(node.target)), aten_op(node.target)
    return rule(node, *all_arguments(op, args, kwargs)) if rule and op else None


def _is_float32(node: fx.Node) -> bool:
    """In 16 bits, a norm's kernels round less often than plain calls would."""
    return all(x.meta["val"].dtype == torch.float32 for x in node.all_input_nodes if torch.is_tensor(x.meta["val"]))


def _last_dims(shape: Sequence[Any]) -> list[int]:
    return list(range(-len(shape), 0))


def _layer_norm(node: fx.Node, x: Any, shape: Sequence[Any], weight: Any, bias: Any, eps: float) -> Any:
    if not _is_float32(node):
        return None
    mean, variance = aten.mean.dim(x, _last_dims(shape), True), aten.var.dim(x, _last_dims(shape), False, True)
    scale = aten.rsqrt.default(aten.add.Tensor(variance, eps))
    return aten.layer_norm.default(x, shape, weight, bias, eps), aten.detach.default(mean), aten.detach.default(scale)


def _layer_norm_backward(
    node: fx.Node, grad: Any, x: Any, shape: Sequence[Any], mean: Any, scale: Any, weight: Any, _: Any, wanted: Any
) -> Any:
    """Its derivative takes the statistics for functions of x, though they come detached."""
    if any(wanted[1:]) or any(each.node.target is not aten.detach.default for each in (mean, scale)):
        return None
    mean, scale = (fx.Proxy(each.node.args[0], each.tracer) for each in (mean, scale))
    if scale.node.target is not aten.rsqrt.default:  # the call before was left as it is
        return None
    add, mul, sub = aten.add.Tensor, aten.mul.Tensor, aten.sub.Tensor
    y, grad = mul(sub(x, mean), scale), grad if weight is None else mul(grad, weight)
    along, offset = (aten.mean.dim(each, _last_dims(shape), True) for each in (mul(grad, y), grad))
    return aten.contiguous.default(mul(sub(grad, add(mul(y, along), offset)), scale)), None, None


def _log_sigmoid(node: fx.Node, x: Any) -> Any:
    """The second result is for its derivative, which does without it."""
    return (aten.log_sigmoid.default(x), aten.log_sigmoid_forward.default(x)[1]) if _is_float32(node) else None


def _log_sigmoid_backward(node: fx.Node, grad: Any, x: Any, _: Any) -> Any:
    return aten.mul.Tensor(grad, aten.sigmoid.default(aten.neg.default(x))) if _is_float32(node) else None


def _prelu_backward(node: fx.Node, grad: Any, x: Any, slope: Any) -> Any:
    if any(user.args[1] and user.users for user in node.users):  # the slope's gradient is read
        return None
    passed = aten.threshold_backward.default(grad, x, 0)  # which gives x a gradient of zeros, as in eager
    return aten.where.self(aten.gt.Scalar(x, 0), passed, aten.mul.Tensor(slope, grad)), None


def _glu(node: fx.Node, x: Any, dim: int, grad: Any = None) -> Any:
    """With a `grad`, its derivative."""
    half, mul = sizes.simplified(node.all_input_nodes[-1].meta["val"].shape[dim] // 2), aten.mul.Tensor
    if not _is_float32(node) or not isinstance(half, int) or not has_plain_strides(node.meta["val"]):
        return None
    value, gate = aten.slice.Tensor(x, dim, 0, half), aten.sigmoid.default(aten.slice.Tensor(x, dim, half, 2 * half))
    if grad is None:
        return aten.contiguous.default(mul(value, gate))
    both = [mul(grad, gate), aten.sigmoid_backward.default(mul(grad, value), gate)]
    return aten.contiguous.default(aten.cat.default(both, dim))


def _mse_backward(node: fx.Node, grad: Any, x: Any, target: Any, reduction: int) -> Any:
    count = sizes.simplified(node.meta["val"].numel()) if reduction == MEAN else 1
    if not (_is_float32(node) and isinstance(count, int) and count and has_plain_strides(node.meta["val"])):
        return None
    return aten.contiguous.default(aten.mul.Tensor(aten.mul.Tensor(aten.sub.Tensor(x, target), 2 / count), grad))


def _fill(node: fx.Node, x: Any, value: Any) -> Any:
    """Autograd makes ones so."""
    source = node.all_input_nodes[0]
    is_new = aten_name(source.target) == "empty_like" and len(source.users) == 1
    return aten.full_like.default(x, value) if is_new and isinstance(value, int | float) else None


def _copy(node: fx.Node, target: Any, x: Any, _: bool) -> Any:
    """Forward mode so gives a tangent the strides of its tensor."""
    source, like, given = node.all_input_nodes[0], node.meta["val"], node.all_input_nodes[-1].meta["val"]
    is_new = aten_name(source.target) == "_new_zeros_with_same_feature_meta" and len(source.users) == 1
    is_alike = like.dtype == given.dtype and sizes.all_equal(like.shape, given.shape) and has_plain_strides(like)
    return aten.clone.default(x, memory_format=torch.contiguous_format) if is_new and is_alike else None


def _product(node: fx.Node, x: Any, weight: Any) -> Any:
    """Forward mode multiplies each layer's input by the weight's tangent, also where that is zeros.

    The result is zero, or NaN in a row that is not finite. So is the layer's own product times zero.
    """
    if not _is_zeros(weight.node):
        return None
    layers = (y for y in x.node.users if aten_name(y.target) in _PRODUCTS and y.args[-2] is x.node and "val" in y.meta)
    for layer in layers:
        if not _is_zeros(layer.args[-1]) and sizes.all_equal(layer.meta["val"].shape, node.meta["val"].shape):
            product = aten.bmm.default if aten_name(node.target) == "bmm" else aten.mm.default
            return aten.mul.Tensor(product(x, fx.Proxy(layer.args[-1], x.tracer)), 0)
    return None


def _is_zeros(node: Any) -> bool:
    """Whether it is one zero, repeated. That is how PyTorch writes out a tangent that it knows to be zeros."""
    while aten_name(node.target) in ("t", "transpose", "view", "unsqueeze"):
        node = node.args[0]
    if aten_name(node.target) != "expand":
        return False
    zero = node.args[0]
    is_intact = all(aten_name(x.target) == "expand" for x in zero.users)
    return zero.target is aten.zeros.default and not zero.args[0] and is_intact


_RULES: dict[str, Callable[..., Any]] = {
    "_prelu_kernel_backward": _prelu_backward,
    "bmm": _product,
    "copy_": _copy,
    "fill_": _fill,
    "glu": _glu,
    "glu_backward": lambda node, grad, x, dim: _glu(node, x, dim, grad),
    "log_sigmoid_backward": _log_sigmoid_backward,
    "log_sigmoid_forward": _log_sigmoid,
    "mm": _product,
    "mse_loss_backward": _mse_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
}
