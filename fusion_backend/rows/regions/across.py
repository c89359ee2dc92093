"""Ends a region in reductions of its rows to fewer: of those with the same index, or of each group of neighbours."""

from collections.abc import Set

import torch

from ...expression.functions import ROUNDINGS
from ...graph import sizes
from ...index.terms import Indexed, Term
from ..across import AS_A_POOL
from ..ir import ANY
from .builder import MIXES_ROWS, Outside, RegionBuilder, width_of
from .ends import is_tracked
from .operands import as_matrix, columns_of, operands_of
from .products import with_axes

_GROUP_KINDS = {"sum": "sum", "amax": "max", "max": "max", "max_pool": "max", "amin": "min", "min": "min"}
_FIRST = {"max": True, "min": True, "max_pool": AS_A_POOL}  # those whose gradient goes to one row


def with_reductions(builder: RegionBuilder, late: Set[Term]) -> RegionBuilder:
    """With those of its members, if there are any. The `late` sums only go into other sums."""
    users = {user for term in builder.members for user in term.users if user not in builder.members}
    larger, wanted = builder.copy(), (users & builder.scope.free) - late
    for term in sorted(wanted if not builder.ensemble else (), key=lambda term: term.serial):
        try:
            if term.op == "index_reduce":
                add_index_reduce(larger, with_axes(term))
            elif term.op in _GROUP_KINDS:
                _add_group_reduce(larger, with_axes(term))
        except Outside as error:
            builder.reasons[term] = larger.reasons[term] = str(error)
    return larger if len(larger.members) > len(builder.members) else builder


def add_index_reduce(builder: RegionBuilder, y: Indexed) -> None:
    (values, index), (kind, empty, includes_base, wraps, _), places = operands_of(y), y.term.detail, y.axes[:1]
    if kind == "sum" and torch.are_deterministic_algorithms_enabled():
        raise Outside("a fused sum by index has no fixed order, which deterministic algorithms ask for")
    if includes_base and is_tracked(y.term):  # eager shares a tie with the base in another way than `maximum` does
        raise Outside("with `include_self`, an extreme by index is fused only without gradients")
    rows, columns, dtype = index.axes, columns_of(y, places), torch.promote_types(y.term.dtype, torch.float32)
    operands = builder.cast(as_matrix(builder, values, rows, columns), dtype), builder.read(index, [rows, ()], True)
    how = {"kind": kind, "height": builder.place_of(places[0].size), "empty": empty, "wraps": wraps}
    builder.admit(y, builder.emit("index_reduce", operands, dtype, (ANY, width_of(columns)), **how), places, columns)


def _add_group_reduce(builder: RegionBuilder, y: Indexed) -> None:
    """Over the last of the rows' axes. A mean is the sum of scaled values."""
    (x,), kind = operands_of(y), _GROUP_KINDS[y.term.op]
    rows, columns = builder.members[x.term].axes(x.axes)
    kept = rows[: len(rows) - len(y.term.summed)]
    if not kept or set(kept + columns) != set(y.axes) or sizes.equal(size := width_of(rows[len(kept) :]), 0):
        raise Outside(MIXES_ROWS)
    terms, dtype = builder.arranged(builder.row(x, rows), columns), torch.promote_types(y.term.dtype, torch.float32)
    if mean := _mean_after(y):
        terms = builder.apply("div", [terms, str(mean.term.operands[1].term.detail)], dtype, terms.shape)
    picks = kind != "sum" and is_tracked(y.term)
    if picks and x.term.dtype in ROUNDINGS:  # which makes ties
        terms = builder.apply(ROUNDINGS[x.term.dtype], [terms], dtype, terms.shape)
    result, how = mean or y, {"kind": kind, "size": size, "first": _FIRST.get(y.term.op) if picks else None}
    table = builder.emit("group_reduce", [builder.cast(terms, dtype)], result.term.dtype, (ANY, terms.width), **how)
    builder.admit(result, builder.passing(table, [y.term] if mean else []), kept, columns)


def _mean_after(total: Indexed) -> Indexed | None:
    """If the sum is only that inside a call of `mean`."""
    user, *others = total.term.users or [total.term]
    if total.term.holders or others or user.op != "div" or user.operands[1].term.op != "const":
        return None
    return Indexed(user, tuple(total.axes[user.operands[0].axes.index(i)] for i in range(len(total.axes))))
