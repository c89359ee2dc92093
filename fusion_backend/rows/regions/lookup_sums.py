"""Makes one lookup of a weighted sum of looked-up rows, as in a bag of words or an interpolation in a grid.

The kernel computes each place and weight from the region's inputs when it needs them, so no value has to hold them all.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence, Set

import numpy
import torch

from ...expression.expression import Builder, Expression, Operand, constant
from ...expression.integer_functions import INDEX_FUNCTIONS
from ...graph import sizes
from ...index.axes import Axes, Axis
from ...index.integers import EXACT, bound, function_of
from ...index.terms import Indexed, Term
from ...index.uses import between
from ..columns import WIDEST
from ..ir import Value
from ..lookups import Walk
from .builder import Outside, RegionBuilder, Row, lengths, matrix, width_of

_MOST_VISITS = 256  # of terms, for one lookup
_MOST_FACTORS = 4  # of a product that is written out

# Where a term is read along each of its axes: at the row, for one of the rows' axes, or else at [fields, terms] places.
_Places = tuple[Axis | numpy.ndarray, ...]


def lookup_sum(builder: RegionBuilder, y: Indexed, rows: Axes) -> Row | None:
    """For a sum. Only the table may need a gradient."""
    summed = tuple(Axis(sizes.simplified(size)) for size in y.term.summed)
    (summand,) = y.operands(summed)
    factors = list(_factors(summand))
    found = [(x, lookup) for x in factors if (lookup := builder.scope.lookup_of(x.term))]
    if len(found) != 1 or builder.ensemble or not builder.widest or not set(rows) <= set(y.axes):
        return None
    ((looked_up, (table, index, along, how)),) = found
    weights, features = [x for x in factors if x is not looked_up], tuple(looked_up.axes[i] for i in along)
    fields = tuple(axis for axis in y.axes if axis not in rows + features)
    if not set(features) <= set(y.axes) - set(rows) or any(set(features) & set(x.axes) for x in weights):
        return None
    if width_of(fields + features) > WIDEST or not 0 < width_of(summed) <= sizes.LONGEST_BAG:
        return None
    if _needs_gradient(y.term) and any(_needs_gradient(x.term) for x in weights):
        return None

    for positions in (builder.scope.positions, frozenset[Term]()):
        code = _Code(builder, rows, fields, summed, positions)
        place = code.integer(*code.at(index.relabelled(looked_up.axes)))
        reals = [code.real(*code.at(x)) for x in weights] or ["1.0"]
        if not (used := code.terms & positions) or code.read <= between(used, set()):
            break
    expression, operands, walks = code.giving(place, functools.reduce(functools.partial(code.call, "mul"), reals))
    steps = dict(zip(("starts", "field_steps", "term_steps"), zip(*walks, strict=True), strict=True))
    height = Axis(sizes.simplified(table.term.sizes[table.axes.index(-2)]))
    read = builder.read_table(table.relabelled({-2: height, -1: next(iter(features), None)}), (height,), features)
    attributes = {**how, "terms": width_of(summed), **steps, "expression": expression}
    value = builder.emit("lookup", [read, *operands], y.term.dtype, matrix(fields + features), **attributes)
    builder.moves_columns = True
    passed = between([summand.term], {x.term for x in weights}) | code.terms
    return Row(builder.passing(value, passed), fields + features)


def _factors(x: Indexed) -> Iterator[Indexed]:
    if x.term.op == "mul" and len(x.term.users) == 1 and not x.term.readers:
        for y in x.operands():
            yield from _factors(y)
    else:
        yield x


def _needs_gradient(term: Term) -> bool:
    if term.holders:
        return any(holder.meta.requires_grad for holder in term.holders)
    return any(_needs_gradient(x.term) for x in term.operands)


def _is_exact(term: Term) -> bool:
    """Whether floats have its very value. An integer that was cast from one has, however large."""
    if term.op == "const":
        return float(numpy.float32(term.detail)) == float(term.detail)
    if term.dtype != torch.int64 or bound(term) < EXACT:
        return True
    return term.op in ("integer", "slice") and all(_is_exact(x.term) for x in term.operands)


def _reciprocal(divisor: str) -> str:
    with numpy.errstate(all="ignore"):
        return constant(float(numpy.reciprocal(numpy.float32(divisor))))


class _Code(Builder):
    """Index code. What it cannot compute, it reads."""

    def __init__(self, builder: RegionBuilder, rows: Axes, fields: Axes, terms: Axes, positions: Set[Term]) -> None:
        super().__init__()
        self._builder, self._rows, self._positions, self._visits = builder, rows, positions, 0
        self._inputs: dict[tuple[Value, Walk], str] = {}
        self.terms: set[Term] = set()  # that it has set out to compute
        self.read: set[Term] = set()  # with rows
        shape = width_of(fields), width_of(terms)
        self._zeros = numpy.zeros(shape, int)
        self._grid = dict(zip(fields + terms, numpy.indices(lengths(fields + terms)).reshape(-1, *shape), strict=True))

    def at(self, x: Indexed) -> tuple[Term, _Places]:
        return x.term, tuple(self._grid.get(axis, axis) for axis in x.axes)

    def giving(self, *outputs: Operand) -> tuple[Expression, list[Value], list[Walk]]:
        """With the operand and the walk behind each of its inputs."""
        whole = self.finish([], outputs)
        read = {key: name for key, name in self._inputs.items() if whole.reads(name)}
        return self.finish(list(read.values()), outputs), [x for x, _ in read], [walk for _, walk in read]

    def integer(self, term: Term, places: _Places) -> Operand:
        with contextlib.suppress(Outside):
            if term.op == "slice":
                return self.integer(*self._sliced(term, places))
            if term.op == "integer" and _is_exact(term):
                return self.call("long", self._computed(term, places))
            if term.op == "long":
                operands = self._operands(term, places)
                return self.call(
                    term.detail, *(x.detail if x.op == "const" else self.integer(x, at) for x, at in operands)
                )
        return self._read(term, places)

    def real(self, term: Term, places: _Places) -> Operand:
        """A float or a boolean. An integer becomes the nearest float."""
        if term.op == "const":
            return str(term.detail)
        with contextlib.suppress(Outside):
            return self.real(*self._sliced(term, places)) if term.op == "slice" else self._computed(term, places)
        if term.dtype == torch.int64:
            return self.call("real", self.integer(term, places) if term.op == "long" else self._read(term, places))
        x = self._read(term, places)
        return self.call("ne", x, constant(0)) if term.dtype == torch.bool else x

    def _computed(self, term: Term, places: _Places) -> Operand:
        if term.dtype not in (torch.float32, torch.int64, torch.bool):  # its last bits would not be eager's
            raise Outside
        if (function := function_of(term)) in (*INDEX_FUNCTIONS, "clamp"):
            x, *others = (self.real(*each) for each in self._operands(term, places))
            if function == "clamp":
                return self.call("clamp_max", self.call("clamp_min", x, others[0]), others[1])
            if function == "div" and term.operands[1].term.op == "const" and self._builder.device.type == "cuda":
                return self.call("mul", x, _reciprocal(term.operands[1].term.detail))  # as eager does there
            return self.call(function, x, *others)
        count = sizes.simplified(term.summed[0]) if term.op == "prod" and len(term.summed) == 1 else None
        if not (isinstance(count, int) and 0 < count <= _MOST_FACTORS):
            raise Outside
        factors = (self.real(*self._operands(term, (*places, self._zeros + i))[0]) for i in range(count))
        return functools.reduce(functools.partial(self.call, "mul"), factors)

    def _operands(self, term: Term, places: _Places) -> list[tuple[Term, _Places]]:
        self._visit(term)
        return [(x.term, tuple(places[i] for i in x.axes)) for x in term.operands]

    def _sliced(self, term: Term, places: _Places) -> tuple[Term, _Places]:
        """The same places in what it is a slice of."""
        self._visit(term)
        base, (axis, start, step, length) = term.operands[0].term, term.detail
        own, size = self._zeros if length == 1 else places[axis], sizes.simplified(base.sizes[axis])
        if isinstance(own, Axis) or not isinstance(size, int):
            raise Outside
        return base, (*places[:axis], range(size)[start:].start + step * own, *places[axis + (length != 1) :])

    def _visit(self, term: Term) -> None:
        """Before it computes the term."""
        self._visits += 1
        is_free = term in self._builder.scope.free or term in self._positions
        if self._visits > _MOST_VISITS or not is_free or term in self._builder.members:
            raise Outside
        self.terms.add(term)

    def _read(self, term: Term, places: _Places) -> Operand:
        pairs = zip(places, term.sizes, strict=True)
        axes = tuple(x if isinstance(x, Axis) else Axis(sizes.simplified(size)) for x, size in pairs)
        columns, own = tuple(x for x in axes if x not in self._rows), [x for x in places if not isinstance(x, Axis)]
        is_repeated = 0 < len(axes) - len(columns) < len(self._rows)  # and would have to be written out for each row
        if is_repeated or term in self._builder.members:
            raise Outside
        walk = _walk(numpy.ravel_multi_index(own, lengths(columns)) if own else self._zeros)
        groups: Sequence[Axes] = [self._rows, columns] if len(columns) < len(axes) else [columns]
        value = self._builder.read(Indexed(term, axes), groups, by_rows=len(groups) == 2)
        self.read.update([term] * value.has_rows)
        return self._inputs.setdefault((value, walk), f"a{len(self._inputs)}")


def _walk(columns: numpy.ndarray) -> Walk:
    """The one that gives these [fields, terms] columns."""
    start, (fields, terms) = int(columns[0, 0]), columns.shape
    walk = Walk(start, int(columns[1 % fields, 0]) - start, int(columns[0, 1 % terms]) - start)
    if not numpy.array_equal(columns, walk.column(*numpy.indices(columns.shape))):
        raise Outside
    return walk
