"""The rules for small matrices in a row."""

from collections.abc import Sequence

import torch

from ...expression.expression import constant
from ...index.axes import Axes
from ...index.matrices import ZERO
from ...index.terms import Indexed
from ..columns import emit_table
from ..ir import ROWS, Value
from .builder import Outside, RegionBuilder, Row, width_of
from .operands import exchanged, row_of, rule

_MOST_UNKNOWNS = 8  # of a system, each of which takes a step along the rows


def _taken(builder: RegionBuilder, x: Row, kept: Axes, over: Axes, places: Sequence[int]) -> Value:
    """For each place along the `kept` axes, its values at these places along the others."""
    builder.require_narrow(x.value.width, width_of(kept) * len(places))
    lines = x.along(kept + over).reshape(width_of(kept), -1).tolist()
    return emit_table(builder, x.value, [[] if i == ZERO else [line[i]] for line in lines for i in places])


@rule("arrange")
def _arrange(builder: RegionBuilder, y: Indexed, rows: Axes, columns: Axes) -> Row:
    (x,), kept, own, over = exchanged(y, rows, columns)
    taken = _taken(builder, row_of(builder, x, rows), kept, over, y.term.detail[1])
    return Row(builder.cast(taken, y.term.dtype), kept + own)


@rule("solve")
def _solve(builder: RegionBuilder, y: Indexed, rows: Axes, columns: Axes) -> Row:
    """By substitution. Each unknown is one quotient for all its uses, so its gradient has eager's NaN and inf."""
    (a, b), kept, own, over = exchanged(y, rows, columns)
    (is_upper, is_unit), size = y.term.detail[1], width_of(own)
    if size > _MOST_UNKNOWNS:
        raise Outside(f"it has {size} unknowns, and a region solves for {_MOST_UNKNOWNS} at most")
    matrix, given = row_of(builder, a, rows), row_of(builder, b, rows)
    rest = builder.cast(builder.arranged(given, kept + over[:1]), torch.float32)
    order = range(size)[:: -1 if is_upper else 1]
    diagonal = _taken(builder, matrix, kept, over, range(0, size * size, size + 1))
    pieces = builder.cast(constant(1), torch.float32, (ROWS, 1)), builder.cast(diagonal, torch.float32)
    divisors = builder.emit("concat", pieces, torch.float32, (ROWS, 1 + rest.width))
    for turn, j in enumerate(order, 1):
        if not is_unit:  # the other columns are divided by one
            divisor = emit_table(builder, divisors, [[1 + i if i % size == j else 0] for i in range(rest.width)])
            rest = builder.apply("div", [rest, divisor], torch.float32, rest.shape)
        if later := order[turn:]:
            factor = _taken(builder, matrix, kept, over, [i * size + j if i in later else ZERO for i in range(size)])
            known = _taken(builder, Row(rest, kept + own), kept, own, [j if i in later else ZERO for i in range(size)])
            share = builder.apply("mul", [factor, known], torch.float32, rest.shape)
            rest = builder.apply("sub", [rest, share], torch.float32, rest.shape)
    return Row(rest, kept + own)
