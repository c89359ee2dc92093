"""The rules for terms that work along a row. Most are a few reductions with pointwise code between them."""

from collections.abc import Callable

import numpy
import torch

from ...expression.expression import Operand, constant
from ...graph import sizes
from ...index.axes import Axes, extent
from ...index.terms import Indexed
from ..columns import emit_table
from ..ir import ROWS, Value
from .builder import MIXES_ROWS, Outside, RegionBuilder, Row, lengths, matrix, width_of
from .operands import as_matrix, axes_before_reshape, dtype_of, operand, operands_of, pieces_of, row_of, rule

_LONGEST_RUN = 128  # of a running total, which takes a time in its square


class _Lines:
    """A term's first operand as `x`, in lines that run `over` some axes, one at each place along the `kept` ones."""

    def __init__(self, builder: RegionBuilder, y: Indexed, rows: Axes, columns: Axes) -> None:
        source = operands_of(y)[0]
        self.over = tuple(x for x in source.axes if x not in y.axes) or y.axes[: y.term.detail[0]]
        if not set(rows).isdisjoint(self.over):
            raise Outside(MIXES_ROWS)
        self._builder, self.x = builder, row_of(builder, source, rows)
        self.kept = tuple(axis for axis in columns if axis not in self.over)
        self._axes = columns if set(self.over) <= set(columns) else _with(self.x.axes, self.kept)
        self._dtype = torch.promote_types(dtype_of(y.term), torch.float32)
        self.length = width_of(self.over)
        builder.require_narrow(self.x.value.width, width_of(self._axes))

    def map(self, write: Callable[..., Operand], *operands: Row) -> Row:
        axes = self.kept if all(set(self.over).isdisjoint(x.axes) for x in operands) else self._axes
        values = [self._builder.arranged(x, axes) for x in operands]
        return Row(self._builder.emit_map(write, values, self._dtype, matrix(axes)), axes)

    def reduce(self, kind: str, x: Row, detached: bool = False) -> Row:
        return self._emit(kind, x, self._lines(x).tolist(), self.kept, detached)

    def accumulate(self, kind: str, x: Row) -> Row:
        if self.length > _LONGEST_RUN:
            raise Outside(f"it runs along {self.length} values, and a region takes {_LONGEST_RUN} at most")
        x = Row(self._builder.arranged(x, self._axes), self._axes) if x.value.width != x.places.size else x
        table = [line[: i + 1] for line in self._lines(x).tolist() for i in range(self.length)]
        return self._emit(kind, x, table, self.kept + self.over)

    def mean(self, x: Row, divisor: float | None = None) -> Row:
        return self.map(lambda f, total: f("div", total, constant(divisor or self.length)), self.reduce("sum", x))

    def centred(self) -> Row:
        return self.map(lambda f, x, mean: f("sub", x, mean), self.x, self.mean(self.x))

    def variance(self, centred: Row, divisor: float | None = None) -> Row:
        return self.mean(self.map(lambda f, x: f("mul", x, x), centred), divisor)

    def first_extreme(self, kind: str) -> Row:
        """Its place, which is the number of values before it. NaN counts as the extreme."""
        extreme = self.reduce(kind, self.x, detached=True)
        hits = self.map(lambda f, x, y: f("real", f("logical_or", f("eq", x, y), f("isnan", x))), self.x, extreme)
        return self.reduce("sum", self.map(lambda f, n: f("real", f("eq", n, "0.0")), self.accumulate("sum", hits)))

    def gather(self, index: Value) -> Row:
        x, lines = self.x.value, self._lines(self.x)
        if len(steps := set(numpy.diff(lines).ravel().tolist())) > 1 or min(steps) < 1:
            own = _with(tuple(axis for axis in self.x.axes if axis not in self.over), self.over)
            x, steps = self._builder.arranged(self.x, own), {1}
            lines = self._lines(Row(x, own))
        places = {"starts": tuple(lines[:, 0].tolist()), "step": steps.pop(), "size": self.length}
        return Row(self._builder.emit("gather", [x, index], x.dtype, index.shape, **places), self.kept)

    def _lines(self, x: Row) -> numpy.ndarray:
        return x.along(self.kept + self.over).reshape(-1, self.length)

    def _emit(self, kind: str, x: Row, table: list[list[int]], axes: Axes, detached: bool = False) -> Row:
        total = emit_table(self._builder, x.value, table, kind, detached)
        return Row(self._builder.cast(total, self._dtype), axes)


def _with(axes: Axes, others: Axes) -> Axes:
    return tuple(dict.fromkeys(axes + others))


def _along(ops: str) -> Callable[[Callable[[_Lines, Indexed], Row]], None]:
    """Registers a rule that is written in `_Lines`."""

    def register(write: Callable[[_Lines, Indexed], Row]) -> None:
        @rule(ops)
        def computed(builder: RegionBuilder, y: Indexed, rows: Axes, columns: Axes) -> Row:
            found = write(_Lines(builder, y, rows, columns), y)
            return found._replace(value=builder.cast(found.value, dtype_of(y.term)))

    return register


# ---- Reductions


@_along("sum prod amax amin")
def _reduction(lines: _Lines, y: Indexed) -> Row:
    return lines.reduce(y.term.op.removeprefix("a"), lines.x)


@_along("count")
def _count(lines: _Lines, y: Indexed) -> Row:
    return lines.reduce("sum", lines.map(lambda f, x: f("real", x), lines.x))


@_along("cumsum cumprod")
def _running(lines: _Lines, y: Indexed) -> Row:
    return lines.accumulate(y.term.op.removeprefix("cum"), lines.x)


@_along("var")
def _variance(lines: _Lines, y: Indexed) -> Row:
    return lines.variance(lines.centred(), y.term.detail)


@_along("argmax argmin")
def _place_of_extreme(lines: _Lines, y: Indexed) -> Row:
    return lines.first_extreme(y.term.op.removeprefix("arg"))


@_along("max min")
def _first_extreme(lines: _Lines, y: Indexed) -> Row:
    return lines.gather(lines.first_extreme(y.term.op).value)


@_along("softmax log_softmax")
def _softmax(lines: _Lines, y: Indexed) -> Row:
    if y.term.detail[1] == "safe":
        raise Outside("it is part of an attention")
    shifted = lines.map(lambda f, x, most: f("sub", x, most), lines.x, lines.reduce("max", lines.x, detached=True))
    total = lines.reduce("sum", weights := lines.map(lambda f, x: f("exp", x), shifted))
    if y.term.op == "softmax":
        return lines.map(
            lambda f, x, scale: f("mul", x, scale), weights, lines.map(lambda f, x: f("reciprocal", x), total)
        )
    return lines.map(lambda f, x, log: f("sub", x, log), shifted, lines.map(lambda f, x: f("log", x), total))


@_along("logsumexp")
def _logsumexp(lines: _Lines, y: Indexed) -> Row:
    most = lines.map(lambda f, x: f("where", f("isinf", x), "0.0", x), lines.reduce("max", lines.x, detached=True))
    total = lines.reduce("sum", lines.map(lambda f, x, most: f("exp", f("sub", x, most)), lines.x, most))
    return lines.map(lambda f, total, most: f("add", f("log", total), most), total, most)


@rule("layer_norm")
def _layer_norm(builder: RegionBuilder, y: Indexed, rows: Axes, columns: Axes) -> Row:
    (count, eps), (x, *parameters) = y.term.detail, y.operands()
    dtype, shape = torch.promote_types(y.term.dtype, torch.float32), matrix(columns)
    if set(columns) == set(y.axes[:count]):
        value = builder.emit("layer_norm", [as_matrix(builder, x, rows, columns)], dtype, shape, eps=eps)
    else:
        lines = _Lines(builder, y, rows, columns)
        scale = lines.map(
            lambda f, x: f("rsqrt", f("add", x, constant(eps))), lines.variance(centred := lines.centred())
        )
        value = lines.map(lambda f, x, scale: f("mul", x, scale), centred, scale).value
    for function, neutral, parameter in zip(("mul", "add"), ("1.0", "0.0"), parameters, strict=True):
        if (given := operand(builder, parameter, rows, columns)) != neutral:
            value = builder.apply(function, [value, given], dtype, shape)
    return Row(builder.cast(value, y.term.dtype), columns)


# ---- Picking by index


@rule("gather")
def _gather(builder: RegionBuilder, y: Indexed, rows: Axes, columns: Axes) -> Row:
    index = as_matrix(builder, operands_of(y)[1], rows, columns)
    return _Lines(builder, y, rows, columns).gather(index)


@rule("one_hot")
def _one_hot(builder: RegionBuilder, y: Indexed, rows: Axes, columns: Axes) -> Row:
    if (classes := y.axes[0]) in rows:
        raise Outside(MIXES_ROWS)
    kept, width = tuple(axis for axis in columns if axis is not classes), width_of(columns)
    builder.require_narrow(width)
    operands = [builder.cast(constant(1), torch.float32, matrix(kept)), as_matrix(builder, y.operands()[0], rows, kept)]
    places = {"starts": tuple(range(0, width, y.term.detail)), "step": 1, "size": y.term.detail}
    return Row(builder.emit("scatter", operands, torch.float32, (ROWS, width), **places), (*kept, classes))


@rule("scatter")
def _scatter(builder: RegionBuilder, y: Indexed, rows: Axes, columns: Axes) -> Row:
    if (places := y.axes[0]) in rows:
        raise Outside(MIXES_ROWS)
    (values, index), kept = operands_of(y), tuple(axis for axis in columns if axis is not places)
    over, size = tuple(axis for axis in index.axes if axis not in y.axes), y.term.detail
    builder.require_narrow(width := width_of(columns), width_of(kept + over))
    operands = [builder.cast(as_matrix(builder, x, rows, kept + over), torch.float32) for x in (values, index)]
    starts = tuple(start for start in range(0, width, size) for _ in range(width_of(over)))
    sums = builder.emit("scatter", operands, torch.float32, (ROWS, width), starts=starts, step=1, size=size)
    return Row(builder.cast(sums, y.term.dtype), (*kept, places))


# ---- Rearranging


@rule("slice take")
def _take(builder: RegionBuilder, y: Indexed, rows: Axes, columns: Axes) -> Row:
    (base,), axis = operands_of(y), y.term.detail[0]
    own = y.axes[axis : axis + (len(y.axes) == len(base.axes))]
    if not set(rows).isdisjoint(own):
        raise Outside(MIXES_ROWS)
    x, along = row_of(builder, base, rows), base.axes[axis]
    builder.require_narrow(x.value.width, width_of(columns))
    if y.term.op == "take":
        places = y.term.detail[1]
    else:
        _, start, step, length = y.term.detail
        places = range(int(along.size))[start::step][:length]
    at = x.axes.index(along)
    taken = x.places.take(list(places) if own else places[0], at)
    return Row(x.value, (*x.axes[:at], *own, *x.axes[at + 1 :]), numpy.asarray(taken))


@rule("reshape broadcast_reshape")
def _reshape(builder: RegionBuilder, y: Indexed, rows: Axes, columns: Axes) -> Row:
    """It may regroup the rows and the columns among themselves."""
    before, own = axes_before_reshape(y.term), y.axes[len(rows) :] if set(rows) & set(y.axes) else y.axes
    if set(rows) & set(y.axes) and rows != y.axes[: len(rows)]:
        raise Outside(MIXES_ROWS)
    split = split_before(before, extent(own))
    x = row_of(builder, y.term.operands[0].relabelled(before), before[:split] or rows)
    if x.view is None and x.axes == before[split:]:
        return Row(x.value, own)
    builder.require_narrow(x.value.width, width_of(own))
    return Row(x.value, own, x.along(before[split:]).reshape(lengths(own)))


def split_before(axes: Axes, width: sizes.Size) -> int:
    """The number of axes before the last few, which have this many places."""
    for split in range(len(axes) + 1):
        if sizes.equal(extent(axes[split:]), width):
            return split
    raise Outside(MIXES_ROWS)


@rule("cat stack")
def _join(builder: RegionBuilder, y: Indexed, rows: Axes, columns: Axes) -> Row:
    if (joined := y.axes[0]) in rows:
        raise Outside(MIXES_ROWS)
    builder.require_narrow(width_of(columns))
    if y.term.dtype == torch.bool:
        raise Outside("it joins masks")
    at, values, places = columns.index(joined), list[Value](), []
    for piece, own in pieces_of(y):
        axes, start = (*columns[:at], *own, *columns[at + 1 :]), sum(x.width for x in values)
        values.append(as_matrix(builder, piece, rows, axes))
        found = start + Row(values[-1], axes).places
        places.append(found if own else numpy.expand_dims(found, at))
    return Row(
        builder.emit("concat", values, dtype_of(y.term), matrix(columns)), columns, numpy.concatenate(places, at)
    )
