"""The rules for small matrices in a row."""

from collections.abc import Sequence
from itertools import combinations

import torch

from ...index.axes import Axes, Axis
from ...index.matrices import ZERO
from ...index.terms import Indexed
from ..columns import emit_table
from ..ir import Value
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
    """Eliminates one unknown after another, and divides by the diagonal last."""
    (a, b), kept, own, over = exchanged(y, rows, columns)
    (is_upper, is_unit), size = y.term.detail[1], width_of(own)
    if size > _MOST_UNKNOWNS:
        raise Outside(f"it has {size} unknowns, and a region solves for {_MOST_UNKNOWNS} at most")
    matrix, given = row_of(builder, a, rows), row_of(builder, b, rows)
    rest = builder.cast(builder.arranged(given, kept + over[:1]), torch.float32)
    order = range(size)[:: -1 if is_upper else 1]
    pairs = [(i, j) for j, i in combinations(order, 2)]  # the places in the triangle

    def divided(x: Value, columns: Sequence[int]) -> Value:
        """By the diagonal's value in each of these columns."""
        if is_unit:
            return builder.cast(x, torch.float32)
        diagonal = _taken(builder, matrix, kept, over, [j * size + j for j in columns])
        return builder.apply("div", [x, diagonal], torch.float32, x.shape)

    triangle, inside = _taken(builder, matrix, kept, over, [i * size + j for i, j in pairs]), (Axis(len(pairs)),)
    factors = Row(divided(triangle, [j for _, j in pairs]), kept + inside)
    for j in order[:-1]:
        places = [pairs.index((i, j)) if (i, j) in pairs else ZERO for i in range(size)]
        factor = _taken(builder, factors, kept, inside, places)
        pivot = _taken(builder, Row(rest, kept + own), kept, own, [ZERO if x == ZERO else j for x in places])
        share = builder.apply("mul", [factor, pivot], torch.float32, rest.shape)
        rest = builder.apply("sub", [rest, share], torch.float32, rest.shape)
    return Row(divided(rest, range(size)), kept + own)
