"""The vocabulary for ops along an axis that row programs take: reductions, running totals, and picking by index."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..graph import sizes
from .axis_ops import real_among, reduced
from .integers import integer
from .terms import Indexed, Terms
from .vocabulary import Call, Value, apply_function, averaged, pointwise, reshaped, rule, sliced

LONGEST_LIST = 256  # of the places in a "take"
_PICKED = "picked"  # the label of the axis that an index runs along
_PADDINGS: dict[str, Callable[[int, int], int]] = {  # the place that fills place i, in a row of n
    "circular": lambda i, n: i % n,
    "reflect": lambda i, n: n - 1 - abs(n - 1 - abs(i)),
    "replicate": lambda i, n: min(max(i, 0), n - 1),
}


def along(terms: Terms, op: str, x: Value, dim: Any, dtype: torch.dtype) -> Indexed | None:
    """For an op whose result has the shape of x."""
    if not isinstance(dim, int) or not x.meta.dtype.is_floating_point or x.meta.dtype.itemsize > dtype.itemsize:
        return None
    over = real_among(x, [x.dim(dim)])
    return terms.along(op, [x.indexed], over, dtype, None) if over else None


@rule("log_softmax _log_softmax special_log_softmax cumsum cumprod")
def _along(terms: Terms, call: Call) -> Indexed | None:
    op = "log_softmax" if "softmax" in call.name else call.name
    return along(terms, op, call.arguments[0], call.get("dim"), call.result.dtype)


@rule("amax amin max min logsumexp special_logsumexp prod")
def _reduction(terms: Terms, call: Call) -> Indexed | None:
    """Equal values share the gradient of an "amax", while the first takes that of a "max"."""
    if call.get("dim") is None:
        return pointwise(terms, call)
    x, op = call.arguments[0], call.name.removeprefix("special_")
    if not x.meta.dtype.is_floating_point or x.meta.dtype.itemsize > call.result.dtype.itemsize:
        return None
    return reduced(terms, call, x, call.get("dim"), call.get("keepdim"), op)


@rule("argmax argmin max min", floats=False, integers=True)
def _place_of_extreme(terms: Terms, call: Call) -> Indexed | None:
    x, op = call.arguments[0], f"arg{call.name.removeprefix('arg')}"
    if call.get("dim") is None or not x.meta.dtype.is_floating_point:
        return None
    return reduced(terms, call, x, call.get("dim"), call.get("keepdim"), op)


@rule("var std var_mean std_mean")
def _variance(terms: Terms, call: Call) -> Indexed | None:
    """The detail of a "var" is its divisor."""
    x, correction = call.arguments[0], call.get("correction", call.get("unbiased"))
    if not (dims := call.get("dim")) or not x.rank:
        return None
    count = sizes.simplified(math.prod(x.meta.shape[dim] for dim in dims))
    if not isinstance(count, int) or (divisor := count - (1 if correction is None else correction)) <= 0:
        return None
    if call.earlier_pieces:
        total = reduced(terms, call, x, dims, call.get("keepdim"), "sum")
        return total and averaged(terms, total, count, call.result.dtype)
    variance = reduced(terms, call, x, dims, call.get("keepdim"), "var", float(divisor))
    if variance is None or call.name.startswith("var"):
        return variance
    return apply_function(terms, call.result.dtype, "norm_root", variance)


@rule("group_norm")
def _group_norm(terms: Terms, call: Call) -> Indexed | None:
    """Of a matrix. Images are left to sequences, which take the call whole."""
    x, groups, weight, bias, eps = call.arguments[:5]
    if x.rank != 2 or not real_among(x, [-2, -1]) or (size := sizes.quotient(x.meta.shape[1], groups)) in (None, 1):
        return None
    shape, dtype = [x.meta.shape[0], groups, size], call.result.dtype
    operands = [reshaped(terms, x.indexed, x.meta.shape, shape), terms.const(1), terms.const(0)]
    normed, last = (
        terms.along("layer_norm", operands, [-1], dtype, eps),
        functools.partial(apply_function, terms, dtype),
    )
    return last("add", last("mul", reshaped(terms, normed, shape, x.meta.shape), weight or 1), bias or 0)


# ---- Places that are known while compiling


def part(terms: Terms, x: Indexed, dim: int, start: int, length: int) -> Indexed:
    return sliced(terms, x, dim, start, 1, length) if dim in x.axes else x


def taken(terms: Terms, x: Indexed, dim: int, places: Sequence[int]) -> Indexed:
    """A "take" has the detail (axis, places)."""
    if dim not in x.axes or list(places) == list(range(x.term.sizes[x.axes.index(dim)])):
        return x
    axis, operand = x.axes.index(dim), Indexed(x.term, tuple(range(len(x.axes))))
    shape = [len(places) if i == axis else size for i, size in enumerate(x.term.sizes)]
    return Indexed(terms.make("take", [operand], shape, x.term.dtype, (axis, tuple(places))), x.axes)


@rule("flip roll repeat tile repeat_interleave")
def _take(terms: Terms, call: Call) -> Indexed | None:
    x, shifts = call.arguments[0], {}
    if not x.rank:
        return x.indexed
    if call.name in ("repeat", "tile"):
        dims = [dim for dim in x.indexed.axes if not sizes.equal(x.meta.shape[dim], call.result.shape[dim])]
    elif not (dims := [call.get("dim")] if call.name == "repeat_interleave" else call.get("dims")) or None in dims:
        return None
    elif call.name == "roll":
        shifts = dict(zip(map(x.dim, dims), call.get("shifts"), strict=True))
    y, dims = x.indexed, list(map(x.dim, dims))
    for dim in dims:
        old, new, shift = x.meta.shape[dim], call.result.shape[dim], shifts.get(dim, 0)
        if not all(isinstance(n, int) for n in (old, new, shift)) or not 0 < new <= LONGEST_LIST or dims.count(dim) > 1:
            return None
        ways = {"flip": lambda i, n=old: n - 1 - i, "repeat_interleave": lambda i, run=new // old: i // run}
        y = taken(terms, y, dim, [ways[call.name](i) if call.name in ways else (i - shift) % old for i in range(new)])
    return y


def listed_index(rank: int, index: Any) -> list[Any] | None:
    """The indices for `aten.index`, if a subscript picks from one dim by a list of numbers, as `x[:, [2, 0]]` does."""
    entries = list(index) if isinstance(index, tuple) else []
    if not entries or not isinstance(places := entries.pop(), list) or {type(x) for x in places} != {int}:
        return None
    if not all(x is Ellipsis or (isinstance(x, slice) and x == slice(None)) for x in entries):
        return None
    return [*[None] * (rank - 1 if Ellipsis in entries else len(entries)), list(places)]


@rule("pad constant_pad_nd")
def _pad(terms: Terms, call: Call) -> Indexed | None:
    """Of the last dim. With constants it is a "cat", and in the other modes a "take"."""
    if not call.get("pad"):
        return None
    x, (before, after, *others) = call.arguments[0], call.get("pad")
    lengths, value = (before, width := x.meta.shape[-1], after), call.get("value") or 0
    if any(others) or not all(isinstance(n, int) and n >= 0 for n in lengths) or not (width and before + after):
        return None
    if source := _PADDINGS.get(call.get("mode")):
        places = [source(i, width) for i in range(-before, width + after)]
        return taken(terms, x.indexed, -1, places) if len(places) <= LONGEST_LIST else None
    if not isinstance(value, int | float | Value):  # the last is a number that differs by turn
        return None
    filling = value.indexed if isinstance(value, Value) else terms.const(value)
    pieces = [(y, n) for y, n in zip((filling, x.indexed, filling), lengths, strict=True) if n]
    is_float = x.meta.dtype.is_floating_point
    return terms.cat([y for y, _ in pieces], -1, [n for _, n in pieces], x.meta.dtype) if is_float else None


# ---- Places that are in a tensor


def picked(terms: Terms, x: Indexed, axis: Any, index: Indexed) -> Indexed | None:
    """`x` and the index have the result's labels, apart from that axis of `x`."""
    if axis not in x.axes or not x.term.dtype.is_floating_point or index.term.dtype == torch.bool:
        return None
    return terms.gather(x.relabelled({label: label for label in x.axes} | {axis: _PICKED}), _PICKED, index)


@rule("gather", integers=True)
def _gather(terms: Terms, call: Call) -> Indexed | None:
    x, dim, index, is_sparse = call.arguments
    others = [other for other in range(-x.rank, 0) if other != x.dim(dim)]
    if is_sparse or x.rank != index.rank or not all(sizes.equal(x.meta.shape[d], index.meta.shape[d]) for d in others):
        return None
    return picked(terms, x.indexed, x.dim(dim), index.indexed)


@rule("index_select", integers=True)
def _index_select(terms: Terms, call: Call) -> Indexed | None:
    x, dim, index = call.arguments
    return picked(terms, x.indexed, x.dim(dim), index.labelled([x.dim(dim)])) if index.rank == 1 else None


@rule("index", integers=True)
def _index(terms: Terms, call: Call) -> Indexed | None:
    """By one vector or list, as in `x[:, order]` or `x[arange(len(x)), label]`. Negative ones count from the end."""
    x, (*earlier, index) = call.arguments
    dim, y = len(earlier) - x.rank, x.indexed
    size, counters = sizes.simplified(x.meta.shape[dim]), [each for each in earlier if each is not None]
    if isinstance(index, list):
        if not isinstance(size, int) or len(index) > LONGEST_LIST or not all(-size <= x < size for x in index):
            return None
        places = [place % size for place in index]
        return taken(terms, y, dim, places) if len(places) > 1 else part(terms, y, dim, places[0], 1)
    if not isinstance(size, int) or any(not each or each.rank != 1 for each in (*counters, index)):
        return None
    if index.meta.dtype != torch.int64 or index.meta.device != x.meta.device:
        return None
    if counters:
        lengths = [each.meta.shape[0] for each in (counters[0], index)]
        is_counted = len(earlier) == 1 and counters[0].indexed.term.op == "position"
        if not is_counted or not sizes.all_equal(lengths, [x.meta.shape[0]] * 2):
            return None
        y = y.relabelled({other: other for other in y.axes} | {-x.rank: dim, dim: _PICKED})
    return picked(terms, y, _PICKED if counters else dim, from_start(terms, index.labelled([dim]), size))


def from_start(terms: Terms, index: Indexed, size: int) -> Indexed:
    apply = functools.partial(integer, terms, torch.int64)
    return apply("where", apply("lt", index, 0), apply("add", index, size), index)


@rule("one_hot", floats=False, integers=True)
def _one_hot(terms: Terms, call: Call) -> Indexed | None:
    """Its first axis is that of the classes."""
    (term, axes), classes = call.arguments[0].indexed, call.get("num_classes")
    if not isinstance(classes, int) or classes < 2:
        return None
    operand = Indexed(term, tuple(range(1, len(axes) + 1)))
    result = terms.make("one_hot", [operand], [classes, *term.sizes], torch.int64, classes)
    return Indexed(result, (-1, *(dim - 1 for dim in axes)))
