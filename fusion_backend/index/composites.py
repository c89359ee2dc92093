"""The vocabulary for ops that are a few others along a row: differences, distances, searches and tests of masks."""

import functools
from dataclasses import replace
from typing import Any

import torch

from ..expression.functions import is_number
from ..graph import sizes
from .axis_ops import real_among, reduced
from .integers import EXACT, integer
from .row_ops import part, picked, taken
from .terms import Indexed, Terms
from .vocabulary import Call, Value, apply_function, rule

_SEARCHED = "searched"  # the label of the axis of a sorted sequence


def _along_all(call: Call, dim: int) -> bool:
    """Whether each tensor varies along this dim."""
    return all(dim in x.indexed.axes for x in call.values())


def without(x: Indexed, dim: int) -> Indexed:
    return x.relabelled({other: other + (other < dim) for other in x.axes})


@rule("nan_to_num")
def _nan_to_num(terms: Terms, call: Call) -> Indexed | None:
    x, *given = call.arguments
    if not (dtype := call.result.dtype).is_floating_point:
        return None
    defaults = 0.0, torch.finfo(dtype).max, torch.finfo(dtype).min
    numbers = [default if y is None else y for y, default in zip(given, defaults, strict=True)]
    return apply_function(terms, dtype, "nan_to_num", x, *numbers)


@rule("diff")
def _diff(terms: Terms, call: Call) -> Indexed | None:
    x, order, dim, before, after = call.arguments
    dim, dtype, pieces = x.dim(dim), call.result.dtype, [each for each in (before, x, after) if each]
    lengths: Any = [sizes.simplified(each.meta.shape[dim]) for each in pieces]
    if not dtype.is_floating_point or any(each.meta.dtype != dtype for each in pieces):
        return None
    if not all(isinstance(n, int) and n for n in (order, *lengths)) or order >= sum(lengths):
        return None
    y = terms.cat([each.indexed for each in pieces], dim, lengths, dtype) if len(pieces) > 1 else x.indexed
    for length in range(sum(lengths) - 1, sum(lengths) - 1 - order, -1):
        y = apply_function(terms, dtype, "sub", *(part(terms, y, dim, start, length) for start in (1, 0)))
    return y


@rule("cosine_similarity")
def _cosine(terms: Terms, call: Call) -> Indexed | None:
    """A norm below eps is raised to that, and still passes its gradient on."""
    a, b, dim, eps = call.arguments
    dim, dtype = dim if dim < 0 else dim - max(a.rank, b.rank), call.result.dtype
    apply = functools.partial(apply_function, terms, dtype)

    def unit(x: Value) -> Indexed:
        norm = apply("norm_root", terms.sum(apply("mul", x, x), [dim], dtype))
        raised = apply("add", norm, apply("detach", apply("sub", eps, norm)))
        return apply("div", x, apply("where", apply("lt", norm, eps), raised, norm))

    return without(terms.sum(apply("mul", unit(a), unit(b)), [dim], dtype), dim) if _along_all(call, dim) else None


@rule("pairwise_distance")
def _distance(terms: Terms, call: Call) -> Indexed | None:
    a, b, order, eps, keeps = call.arguments
    if order not in (1, 2) or not _along_all(call, -1):
        return None
    total = distance(terms, a, b, order, eps, call.result.dtype)
    return total if keeps else without(total, -1)


def distance(terms: Terms, a: Value, b: Value, order: float, eps: float, dtype: torch.dtype) -> Indexed:
    """In the L1 or the L2 norm along the last dim, which stays."""
    apply = functools.partial(apply_function, terms, dtype)
    gap = apply("add", apply("sub", a, b), eps)
    total = terms.sum(apply("abs", gap) if order == 1 else apply("mul", gap, gap), [-1], dtype)
    return total if order == 1 else apply("norm_root", total)


@rule("cross linalg_cross")
def _cross(terms: Terms, call: Call) -> Indexed | None:
    a, b, dim = call.arguments
    if dim is None or not _along_all(call, dim := a.dim(dim)):
        return None
    apply = functools.partial(apply_function, terms, call.result.dtype)
    (a1, a2), (b1, b2) = ([taken(terms, x.indexed, dim, turn) for turn in ((1, 2, 0), (2, 0, 1))] for x in (a, b))
    return apply("sub", apply("mul", a1, b2), apply("mul", a2, b1))


@rule("any all")
def _any(terms: Terms, call: Call) -> Indexed | None:
    x, dims = call.arguments[0], call.get("dim")
    if x.meta.dtype != torch.bool or dims is None:
        return None
    if call.name == "all":
        x = replace(x, indexed=apply_function(terms, torch.bool, "logical_not", x))
    counting = replace(call, result=replace(call.result, dtype=torch.int64))
    count = reduced(terms, counting, x, dims, call.get("keepdim"), "count")
    return count and integer(terms, torch.bool, "eq" if call.name == "all" else "ne", count, 0)


@rule("searchsorted bucketize", floats=False, integers=True)
def _search(terms: Terms, call: Call) -> Indexed | None:
    """A value's place in a sorted sequence is the number of those before it. NaN comes after all."""
    sequence, x = call.arguments[:2][:: 1 if call.name == "searchsorted" else -1]
    if is_number(x) or call.get("sorter") or not x.meta.dtype.is_floating_point or x.meta.dtype != sequence.meta.dtype:
        return None
    if not sequence.rank or not real_among(sequence, [-1]):
        return None
    bounds = sequence.labelled([*range(-sequence.rank, -1), _SEARCHED])
    apply, is_right = functools.partial(apply_function, terms, torch.bool), call.get("side") == "right"
    after = apply("gt" if is_right or call.get("right") else "ge", bounds, x)
    return terms.sum(apply("logical_not", after), [_SEARCHED], torch.int64, "count")


@rule("take_along_dim", floats=False, integers=True)
def _take_along(terms: Terms, call: Call) -> Indexed | None:
    """Unlike `gather`, it broadcasts, and wraps an index around. One that is too large for that is out of range."""
    x, index, dim = call.arguments
    if dim is None or not x.rank or not isinstance(size := sizes.simplified(x.meta.shape[dim]), int) or not size:
        return None
    apply = functools.partial(integer, terms, torch.int64)
    place = apply("where", apply("lt", apply("abs", index), EXACT), apply("remainder", index, size), index)
    return picked(terms, x.indexed, x.dim(dim), place)
