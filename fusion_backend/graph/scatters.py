"""Writes a sum by index onto any base, and a mean by index, with a sum onto zeros, in which a region can end."""

import functools
from typing import Any, NamedTuple

import torch
from torch import fx

from ..expression.functions import all_arguments
from . import sizes
from .editing import call_before, redirect
from .trace import ZEROS, Trace, aten_name

aten = torch.ops.aten

_SUMS = aten.index_add.default, aten.scatter_add.default
_REDUCTIONS = aten.index_reduce.default, aten.scatter_reduce.two
_FEWEST_ROWS = 2  # for each of the base's, so that one more pass over the base costs little


class _Scatter(NamedTuple):
    base: fx.Node
    dim: int
    places: fx.Node
    rows: fx.Node
    kind: Any = "sum"
    includes_base: bool = True


def split_scatters(trace: Trace) -> None:
    for node in [x for x in trace.graph.nodes if x.target in (*_SUMS, *_REDUCTIONS)]:
        arguments = all_arguments(node.target, node.args, node.kwargs)
        if node.target in _SUMS and arguments[4:] not in ([], [1]):  # an alpha
            continue
        each = _Scatter(*(arguments[:4] if node.target in _SUMS else arguments))
        has_base = each.kind == "sum" and each.includes_base and aten_name(each.base.target) not in ZEROS
        if (has_base or each.kind == "mean") and _takes_many_rows(trace, each) and trace.meta[node].is_contiguous:
            redirect(trace, node.users, node, _split(trace, node, each))
            trace.graph.erase_node(node)


def _takes_many_rows(trace: Trace, each: _Scatter) -> bool:
    """Of float32, along the first dim, and each to one place."""
    base, places, rows = (trace.meta[x] for x in (each.base, each.places, each.rows))
    if len(base.shape) < 2 or each.dim % len(base.shape) or not sizes.all_equal(base.shape[1:], rows.shape[1:]):
        return False
    is_plain = base.dtype == rows.dtype == torch.float32 and places.dtype == torch.int64 and base.is_contiguous
    is_spread = sizes.all_equal(places.shape, rows.shape) and all(sizes.equal(x, 0) for x in places.strides[1:])
    height, count, *widths = (sizes.example(x) or 0 for x in (base.shape[0], *rows.shape))
    return is_plain and (len(places.shape) == 1 or is_spread) and all(widths) and 0 < _FEWEST_ROWS * height <= count


def _split(trace: Trace, node: fx.Node, each: _Scatter) -> fx.Node:
    call, rank = functools.partial(call_before, trace, node), len(trace.meta[node].shape)

    def first_column(x: fx.Node) -> fx.Node:
        return first_column(call(aten.select.int, x, 1, 0)) if len(trace.meta[x].shape) > 1 else x

    def reading(x: fx.Node, result: fx.Node) -> fx.Node:
        trace.saved[result] = [x] if trace.needs_gradient(result) else []
        return result

    places = first_column(each.places)
    total = reading(
        places, call(aten.index_add.default, call(aten.zeros_like.default, each.base), 0, places, each.rows)
    )
    total = call(aten.add.Tensor, each.base, total) if each.includes_base else total
    if each.kind == "sum":
        return total
    start = call(aten.full_like.default, first_column(each.base), int(each.includes_base))
    count = call(aten.index_add.default, start, 0, places, call(aten.ones_like.default, places, dtype=torch.float32))
    count = call(aten.view.default, count, [-1, *[1] * (rank - 1)])
    divisor = call(aten.clamp_min.default, count, 1)
    mean = reading(divisor, call(aten.div.Tensor, total, divisor))
    if each.includes_base:
        return mean
    return reading(is_empty := call(aten.eq.Scalar, count, 0), call(aten.where.self, is_empty, each.base, mean))
