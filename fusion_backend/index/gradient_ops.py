"""The vocabulary for the calls that autograd writes, where a model takes derivatives."""

import functools

from ..expression.functions import is_number
from ..graph import sizes
from .axis_ops import real_among
from .terms import Indexed, Terms
from .vocabulary import Call, apply_function, rule


@rule("gelu_backward")
def _gelu_backward(terms: Terms, call: Call) -> Indexed | None:
    grad, x, approximate = call.arguments[:3]
    function = "gelu_tanh_backward" if approximate == "tanh" else "gelu_backward"
    return apply_function(terms, call.result.dtype, function, grad, x)


@rule("elu_backward")
def _elu_backward(terms: Terms, call: Call) -> Indexed | None:
    grad, *constants, x = call.arguments
    if not all(map(is_number, constants)):
        return None
    return apply_function(terms, call.result.dtype, "elu_backward", grad, x, *constants)


@rule("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward(terms: Terms, call: Call) -> Indexed | None:
    grad, y, dim = call.arguments[:3]
    dtype, apply = call.result.dtype, functools.partial(apply_function, terms, call.result.dtype)
    if not (over := real_among(y, [y.dim(dim)])) or y.meta.dtype != dtype:
        return None
    if "log" not in call.name:
        return apply("mul", y, apply("sub", grad, terms.sum(apply("mul", grad, y), over, dtype)))
    if not real_among(grad, over):
        return None
    return apply("sub", grad, apply("mul", apply("exp", y), terms.sum(grad.indexed, over, dtype)))


@rule("slice_backward select_backward")
def _slice_backward(terms: Terms, call: Call) -> Indexed | None:
    """It is a "cat" with zeros."""
    grad, dim = call.arguments[0], call.get("dim") % call.rank - call.rank
    whole, start = sizes.simplified(call.result.shape[dim]), call.get("index", call.get("start"))
    length: sizes.Size
    if call.name == "select_backward":
        x, length = grad.labelled([other for other in range(-call.rank, 0) if other != dim]), 1
    else:
        x, length = grad.indexed, sizes.simplified(grad.meta.shape[dim])
    if sizes.equal(length, whole):
        return x
    if not all(isinstance(n, int) for n in (whole, start, length)) or call.get("step", 1) != 1 or not length:
        return None
    start = max(0, start + whole) if start < 0 else start
    lengths = start, length, whole - start - length
    pieces = [(y, n) for y, n in zip((terms.const(0), x, terms.const(0)), lengths, strict=True) if n]
    is_float = call.result.dtype.is_floating_point
    return terms.cat([y for y, _ in pieces], dim, [n for _, n in pieces], call.result.dtype) if is_float else None
