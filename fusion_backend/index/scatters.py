"""The vocabulary for assignments to a part of a tensor, once graph/assignments.py has made them functional.

A "scatter" adds values up at the places along its first axis that an index gives. Its detail is that axis's size.
An "index_reduce" does the like with whole rows, by one vector of places, and its detail is a `ByIndex`.
"""

import functools
import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch

from ..expression.functions import is_number
from ..graph import sizes
from .integers import integer
from .row_ops import LONGEST_LIST, from_start, part, taken
from .terms import Indexed, Terms
from .vocabulary import Call, Value, apply_function, as_number, reshaped, rule

_KINDS = {"sum": "sum", "amax": "max", "amin": "min"}


class ByIndex(NamedTuple):
    kind: str
    empty: str | None  # the extreme of no rows
    includes_base: bool  # whether the rows have been compared with that
    wraps: bool | None  # whether a negative place counts from the end
    height: Hashable


@rule("slice_scatter select_scatter")
def _slice_scatter(terms: Terms, call: Call) -> Indexed | None:
    base, new, dim, *bounds = call.arguments
    dim, dtype, size = base.dim(dim), call.result.dtype, sizes.simplified(base.meta.shape[dim])
    if not isinstance(size, int) or not size or not all(isinstance(n, int | None) for n in bounds):
        return None
    if not dtype.is_floating_point or new.meta.dtype != dtype:
        return None
    if call.name == "select_scatter":
        places, y = range(size)[bounds[0] :][:1], new.labelled([x for x in range(-base.rank, 0) if x != dim])
    else:
        places, y = range(size)[slice(*bounds)], new.indexed
    if len(places) in (0, size):
        return y if places and call.name == "slice_scatter" else None
    if places.step == 1:
        before, after = (0, places.start), (places.stop, size - places.stop)
        ends = [[(part(terms, base.indexed, dim, start, n), n)] if n else [] for start, n in (before, after)]
        pieces, lengths = zip(*ends[0], (y, len(places)), *ends[1], strict=True)
        return terms.cat(pieces, dim, lengths, dtype)
    if size > LONGEST_LIST:
        return None
    both = terms.cat([base.indexed, y], dim, [size, len(places)], dtype)
    return taken(terms, both, dim, [size + places.index(i) if i in places else i for i in range(size)])


@rule("scatter scatter_add", floats=False, integers=True)
def _scatter(terms: Terms, call: Call) -> Indexed | None:
    base, dim, index, new = call.arguments[:4]
    if call.get("reduce") or not base.rank or index.rank != base.rank:
        return None
    if call.name == "scatter_add" and (rows := _reduced_rows(terms, call)):
        return rows
    others = [other for other in range(-base.rank, 0) if other != base.dim(dim)]
    fits = all(sizes.equal(base.meta.shape[other], index.meta.shape[other]) for other in others)
    if not fits or not (
        is_number(new) or (isinstance(new, Value) and sizes.all_equal(new.meta.shape, index.meta.shape))
    ):
        return None
    return _written(terms, base, base.dim(dim), index.indexed, index.meta.shape[dim], new, call.name == "scatter_add")


@rule("index_put", floats=False, integers=True)
def _index_put(terms: Terms, call: Call) -> Indexed | None:
    """By one vector, as in `x[:, places] = y`, or in a matrix `x[arange(len(x)), label] = y`."""
    base, (*earlier, index), new, adds = call.arguments
    if flat := _by_one_index(terms, call):
        y = _index_put(terms, flat)
        return y and reshaped(terms, y, flat.arguments[0].meta.shape, base.meta.shape)
    if not index or index.rank != 1 or new.rank > base.rank:
        return None
    if index.meta.dtype != torch.int64 or {index.meta.device, new.meta.device} != {base.meta.device}:
        return None
    if adds and not earlier and (rows := _by_index(terms, base, 0, index.labelled([-base.rank]), new, wraps=True)):
        return rows
    if not isinstance(size := sizes.simplified(base.meta.shape[dim := len(earlier) - base.rank]), int):
        return None
    if any(earlier):
        rows, lengths = earlier[0], [base.meta.shape[0]] * 2
        if base.rank != 2 or new.rank > 1 or rows.rank != 1 or rows.indexed.term.op != "position":
            return None
        if not sizes.all_equal([rows.meta.shape[0], index.meta.shape[0]], lengths):
            return None
        new = replace(new, indexed=new.labelled([-2]))
        return _written(terms, base, dim, from_start(terms, index.labelled([-2]), size), 1, new, adds)
    return _written(terms, base, dim, from_start(terms, index.labelled([dim]), size), index.meta.shape[0], new, adds)


def _by_one_index(terms: Terms, call: Call) -> Call | None:
    """For `x[..., i, j] = y` in small matrices, as with `tril_indices`: the same on their flattened values."""
    x, indices, *others = call.arguments
    if x.rank < 3 or len(indices) != x.rank or any(each is not None for each in indices[:-2]):
        return None
    pair, shape = indices[-2:], cast(list[int], [sizes.simplified(size) for size in x.meta.shape[-2:]])
    if not all(isinstance(n, int) for n in shape) or (count := math.prod(shape)) > LONGEST_LIST:
        return None
    kind = (torch.int64, x.meta.device, 1)
    if not all(isinstance(i, Value) and (i.meta.dtype, i.meta.device, i.rank) == kind for i in pair):
        return None
    if not sizes.all_equal(pair[0].meta.shape, pair[1].meta.shape):
        return None
    apply = functools.partial(integer, terms, torch.int64)
    i, j = (from_start(terms, each.indexed, n) for each, n in zip(pair, shape, strict=True))
    place = apply("add", apply("mul", i, shape[1]), j)
    for index, size in zip((i, j), shape, strict=True):  # one that is out of range makes the place so
        place = apply("where", apply("logical_and", apply("ge", index, 0), apply("lt", index, size)), place, count)
    flat = replace(x.meta, shape=(*x.meta.shape[:-2], count))
    given = Value(reshaped(terms, x.indexed, x.meta.shape, flat.shape), flat)
    return replace(call, arguments=[given, [*indices[:-2], Value(place, pair[0].meta)], *others])


@rule("index_add index_reduce scatter_reduce", floats=False, integers=True)
def _reduced_rows(terms: Terms, call: Call) -> Indexed | None:
    (base, dim, index, new), kind = call.arguments[:4], _KINDS.get(call.get("reduce", "sum"))
    if not kind or not base.rank or call.get("alpha", 1) != 1:
        return None
    if call.name.startswith("scatter") and not sizes.all_equal(index.meta.shape, new.meta.shape):
        return None
    places = index.indexed if call.name.startswith("scatter") else index.labelled([base.dim(dim)])
    return _by_index(terms, base, dim, places, new, kind, call.get("include_self", True))


def _by_index(
    terms: Terms,
    base: Value,
    dim: int,
    index: Indexed,
    new: Value,
    kind: str = "sum",
    includes_base: bool = True,
    wraps: bool | None = None,
) -> Indexed | None:
    """The base has to be filled with one number, and for a sum with zero."""
    dim, dtype, filling = base.dim(dim), base.meta.dtype, as_number(base)
    if (
        not is_number(filling)
        or (kind == "sum" and filling)
        or base.meta.requires_grad
        or (dim == -1 and base.rank > 1)
    ):
        return None
    if not dtype.is_floating_point or (new.meta.dtype, new.rank, index.axes) != (dtype, base.rank, (dim,)):
        return None
    others = [x for x in sizes.real_dims(base.meta.shape) if x != dim]
    (length,), height, widths = index.term.sizes, base.meta.shape[dim], [base.meta.shape[x] for x in others]
    if set(new.indexed.axes) != {dim, *others} or dim not in sizes.real_dims(base.meta.shape):
        return None
    if not sizes.all_equal([new.meta.shape[x] for x in (dim, *others)], [length, *widths]):
        return None
    values, empty = new.indexed, None if kind == "sum" else repr(filling)
    if empty and includes_base:
        values = apply_function(terms, dtype, f"{kind}imum", values, filling)
    position, detail = (
        {x: i for i, x in enumerate([*others, dim], 1)},
        ByIndex(kind, empty, bool(empty and includes_base), wraps, sizes.symbolic(height)),
    )
    operands = [x.relabelled(position) for x in (values, index)]
    return Indexed(terms.make("index_reduce", operands, [height, *widths], dtype, detail, [length]), (dim, *others))


def _written(
    terms: Terms, base: Value, dim: int, index: Indexed, length: sizes.Size, new: Any, adds: bool
) -> Indexed | None:
    """Where an index is repeated, PyTorch does not say which value is kept. This keeps their mean."""
    dtype, size = base.meta.dtype, sizes.simplified(base.meta.shape[dim])
    if not dtype.is_floating_point or not isinstance(size, int) or size < 2:
        return None
    if (dim not in index.axes and not sizes.equal(length, 1)) or not (is_number(new) or new.meta.dtype == dtype):
        return None
    apply = functools.partial(apply_function, terms, dtype)
    values = terms.const(new) if is_number(new) else new.indexed
    if adds:
        return apply("add", base, _sums(terms, values, index, dim, size, dtype))
    count = _sums(terms, terms.const(1), index, dim, size, dtype)
    if values.term.op != "const":
        total = _sums(terms, values, index, dim, size, dtype)
        fixed = apply("detach", total)  # each of the values gets the whole gradient, as in eager
        mean = apply("add", apply("div", fixed, count), apply("sub", total, fixed))
        values = apply("where", apply("gt", count, 1), mean, total)
    return apply("where", apply("gt", count, 0), values, base)


def _sums(terms: Terms, values: Indexed, index: Indexed, dim: int, size: int, dtype: torch.dtype) -> Indexed:
    axes = {axis: n for x in (values, index) for axis, n in zip(x.axes, x.term.sizes, strict=True)}
    summed = [axes.pop(dim)] if dim in axes else []
    position = {label: i for i, label in enumerate([*axes, dim], 1)}
    operands = [x.relabelled(position) for x in (values, index)]
    return Indexed(terms.make("scatter", operands, [size, *axes.values()], dtype, size, summed), (dim, *axes))
