"""The rule for ops that order a row's values. A value's rank is the number of those that come before it."""

from collections.abc import Callable

import torch

from ...expression.expression import Operand, constant
from ...index.axes import Axes, Axis
from ...index.ordering import Ranks
from ...index.terms import Indexed, Term
from ..columns import emit_table
from ..ir import Value
from .builder import Outside, RegionBuilder, Row, matrix, width_of
from .operands import exchanged, row_of, rule


@rule("ranked")
def _ranked(builder: RegionBuilder, y: Indexed, rows: Axes, columns: Axes) -> Row:
    (source,), kept, own, over = exchanged(y, rows, columns)
    ranks: Ranks = y.term.detail[1]
    x, size = row_of(builder, source, rows), width_of(over)
    builder.require_narrow(x.value.width, width_of(kept) * size * size)
    if not ranks.is_stable and _tells_ties_apart(y.term):
        raise Outside("PyTorch leaves the order of equal values open; use `sort(stable=True)`, and slice its results")
    values = builder.arranged(x, kept + over)
    if (key := ("order", values, size, ranks.descending)) not in builder.inlined:
        builder.inlined[key] = _order(builder, builder.cast(values, values.dtype), size, ranks.descending)
    starts = range(0, values.width, size)
    table = [[start + rank] for start in starts for rank in ranks.taken]
    found = builder.inlined[key] if len(table) == values.width else emit_table(builder, builder.inlined[key], table)
    found = builder.cast(found, torch.float32)
    if y.term.dtype.is_floating_point:
        values, firsts = builder.cast(values, values.dtype), tuple(x for x in starts for _ in ranks.taken)
        found = builder.emit("gather", [values, found], values.dtype, found.shape, starts=firsts, step=1, size=size)
        if ranks.nan_wins:
            most = emit_table(builder, values, [range(x, x + size) for x in starts], "max", detached=True)
            found = builder.emit_map(_or_nan, [found, most], torch.float32, found.shape)
        found = builder.cast(found, y.term.dtype)
    return Row(found, kept + own)


def _or_nan(f: Callable[..., Operand], x: Operand, other: Operand) -> Operand:
    return f("where", f("isnan", other), other, x)


def _tells_ties_apart(term: Term) -> bool:
    """Whether the graph reads the places of the values that it orders, or passes a gradient to them."""
    others = (x for x in term.operands[0].term.users if x.op == "ranked" and x.live and not x.detail[1].is_stable)
    return (term.differentiated and term.detail[1].is_tracked) or any(x.dtype == torch.int64 for x in others)


def _order(builder: RegionBuilder, x: Value, size: int, descending: bool) -> Value:
    """For each run of so many columns, their places in a stable order."""
    runs, own, other = Axis(x.width // size), Axis(size), Axis(size)
    pairs = [builder.arranged(Row(x, (runs, axis)), (runs, own, other)) for axis in (own, other)]

    def follows(f: Callable[..., Operand], a: Operand, b: Operand) -> Operand:
        """Whether `a` may come after `b`."""
        small, large = (a, b) if descending else (b, a)
        return f("logical_or", f("le", small, large), f("isnan", large))

    shape = matrix((runs, own, other))
    or_equal = builder.emit_map(lambda f, a, b: f("real", follows(f, a, b)), pairs, torch.float32, shape)
    strictly = builder.emit_map(
        lambda f, a, b: f("real", f("logical_not", follows(f, b, a))), pairs, torch.float32, shape
    )
    places = [(column * size, column % size) for column in range(x.width)]  # each with the start of its pairs
    earlier = emit_table(builder, or_equal, [range(start, start + i) for start, i in places])
    later = emit_table(builder, strictly, [range(start + i + 1, start + size) for start, i in places])
    rank = builder.apply("add", [earlier, later], torch.float32, x.shape)

    ones = builder.cast(constant(1), torch.float32, x.shape)
    counter = builder.cast(emit_table(builder, ones, [range(i) for _, i in places]), torch.float32)
    starts = tuple(column - column % size for column in range(x.width))
    order = builder.emit("scatter", [counter, rank], torch.float32, x.shape, starts=starts, step=1, size=size)
    return builder.cast(order, torch.float32)
