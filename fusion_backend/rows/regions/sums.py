"""Adds to a region the sums of its values, and the pointwise code that follows those sums.

A sum of sums becomes one sum, if only additions and scalings come between the two.
"""

import contextlib
import math
from collections.abc import Container, Hashable, Sequence, Set
from typing import Any, NamedTuple

import torch

from ...expression.expression import MAX_EXPRESSION, constant
from ...expression.functions import FUNCTIONS
from ...graph import sizes
from ...index.axes import Axes, Axis, extent
from ...index.integers import function_of
from ...index.terms import Indexed, Term
from ..columns import WIDEST
from ..ir import ROWS, Shape, Value
from .builder import Outside, RegionBuilder
from .ends import FOLDS
from .operands import as_matrix, dtype_of, is_table, is_worth_computing, operands_of
from .products import in_memory_order, with_axes
from .queue import Queue


class _Left(NamedTuple):
    """What sums have left of a value's rows and of its columns, and whether each side is still whole."""

    rows: tuple[Any, ...]
    columns: tuple[Any, ...]
    whole: tuple[bool, bool]

    def relabelled(self, labels: Any) -> "_Left":
        return _Left(tuple(labels[a] for a in self.rows), tuple(labels[a] for a in self.columns), self.whole)

    def without(self, summed: Axes) -> "_Left":
        rows, columns = (tuple(axis for axis in side if axis not in summed) for side in self[:2])
        return _Left(rows, columns, (self.whole[0] and rows == self.rows, self.whole[1] and columns == self.columns))

    @property
    def shape(self) -> Shape | None:
        """None if a side is only partly summed, which no value of a row program is."""
        if self.rows:
            return (ROWS,) if self.whole[0] and not self.columns else None
        return ((int(extent(self.columns)),) if self.whole[1] else None) if self.columns else ()


def add_sums(builder: RegionBuilder, sums: Set[Term]) -> None:
    """Of the sums and the folds of its members, only those in `sums` are taken."""
    adder, depths = _Adder(builder), dict[Term, int]()
    queue = Queue(user for term in builder.members for user in _users_behind_reshapes(term) if user in sums)
    for term in queue:
        with contextlib.suppress(Outside):
            depth = 1 + max(depths.get(x.term, 0) for x in term.operands)
            if term in builder.scope.free and term not in builder.members and depth <= MAX_EXPRESSION:
                (adder.add_fold if term.op in FOLDS and term in sums else adder.add)(with_axes(term))
                depths[term] = depth
                queue.extend(term.users)


def is_wide(x: Value) -> bool:
    return x.is_matrix and x.width > WIDEST


def _users_behind_reshapes(term: Term) -> list[Term]:
    return [x for user in term.users for x in (_users_behind_reshapes(user) if user.op == "reshape" else [user])]


class _Adder:
    def __init__(self, builder: RegionBuilder) -> None:
        self._builder = builder
        self._left: dict[Term, _Left] = {}  # for the terms after a sum, with the places of their axes

    def add(self, x: Indexed) -> None:
        builder, left = self._builder, self._left_of_sum(x) if x.term.op == "sum" else self._left_of_pointwise(x)
        if left.shape and builder.ensemble:
            raise Outside
        if (shape := left.shape) is None:
            builder.run_before(x.term)
            builder.passed.add(x.term)
        elif x.term.op == "sum":
            total = _Total(builder, self._left, shape, x.term.dtype).of_sum(x.term)
            builder.admit(x, builder.cast(total, x.term.dtype), left.rows, left.columns)
        else:
            operands = [_operand(builder, y, left.rows + left.columns, shape) for y in x.operands()]
            builder.admit(
                x, builder.apply(str(function_of(x.term)), operands, x.term.dtype, shape), left.rows, left.columns
            )
        self._note(x, left)

    def add_fold(self, x: Indexed) -> None:
        """Narrow rows are reduced like any other work along them."""
        builder, source = self._builder, x.term.operands[0].term
        if source not in builder.members or not is_wide(builder.members[source].value):
            raise Outside
        if (left := self._left_of_sum(x)).shape != (ROWS,):
            raise Outside
        total = builder.emit("fold", [builder.whole(source)], torch.float32, (ROWS,), kind=FOLDS[x.term.op])
        builder.admit(x, builder.cast(total, x.term.dtype), left.rows, ())
        self._note(x, left)

    def _note(self, x: Indexed, left: _Left) -> None:
        self._left[x.term] = left.relabelled({axis: i for i, axis in enumerate(x.axes)})

    def _left_of_sum(self, x: Indexed) -> _Left:
        summed = tuple(map(Axis, x.term.summed))
        (y,) = x.operands(summed)
        if y.term in self._left:
            return self._left[y.term].relabelled(y.axes).without(summed)
        if y.term in self._builder.members:
            return _Left(*self._builder.members[y.term].axes(y.axes), (True, True)).without(summed)
        if x.axes:
            raise Outside
        return _Left((), (), (False, False))  # of a reshape

    def _left_of_pointwise(self, x: Indexed) -> _Left:
        if not function_of(x.term) or x.term.dtype == torch.int64:
            raise Outside
        first, *others = (self._left[y.term].relabelled(y.axes) for y in x.operands() if y.term in self._left)
        if len(first.rows + first.columns) != len(x.axes):
            raise Outside
        if any((other[:2], other.shape) != (first[:2], first.shape) for other in others):
            raise Outside
        whole = (all(each.whole[side] for each in (first, *others)) for side in (0, 1))
        return _Left(first.rows, first.columns, (next(whole), next(whole)))


def _operand(builder: RegionBuilder, x: Indexed, axes: Axes, shape: Shape) -> Value | str:
    """For a map of sums, which has these axes."""
    term = x.term
    if member := builder.members.get(term):
        if not member.value.is_matrix:
            return member.value
        if member.axes(x.axes) != (axes, ()) or shape != (ROWS,)[: len(axes)] or term.dtype == torch.bool:
            raise Outside
        return builder.emit("sum", [builder.whole(term)], torch.promote_types(term.dtype, torch.float32), shape)
    if term.op == "const":
        return str(term.detail)
    if term.op == "size" and sizes.is_arithmetic(term.summed[0]):
        return builder.size(term.summed[0])
    if term.op in FUNCTIONS and not term.holders:  # such as the product in `torch.add(a, b, alpha=2)`
        return builder.apply(term.op, [_operand(builder, y, axes, shape) for y in x.operands()], term.dtype, shape)
    if not shape and not x.axes and is_worth_computing(builder, term):
        with contextlib.suppress(Outside):
            return _scalar_of_inputs(builder, x)
    if not term.dtype.is_floating_point or 0 < len(x.axes) < len(axes):
        raise Outside
    return builder.read(x, [axes] if x.axes else [], by_rows=shape == (ROWS,))


def _scalar_of_inputs(builder: RegionBuilder, x: Indexed) -> Value:
    """Such as the number of labels that count, or an entropy that only depends on parameters."""
    term, dtype = x.term, torch.promote_types(dtype_of(x.term), torch.float32)
    if function := function_of(term):
        return builder.apply(function, [_operand(builder, y, (), ()) for y in x.operands()], dtype_of(term), ())
    if term.op not in ("sum", "count") or builder.ensemble:
        raise Outside
    (summand,), rows = operands_of(x), builder.sizes[0]
    axes = in_memory_order(summand)
    by_rows = sizes.equal(extent(axes), rows)
    if not by_rows and (sizes.equal(rows, 0) or not is_table(builder, x)):
        raise Outside
    terms = as_matrix(builder, summand, *((axes, ()) if by_rows else ((), axes)))
    total = builder.emit("sum", [builder.cast(terms, dtype)], dtype, ())
    return total if by_rows else builder.apply("div", [total, builder.size(rows)], dtype, ())  # each row has them all


class _Total:
    """Writes sums to one shape, in terms of sums of the region's matrices."""

    def __init__(self, builder: RegionBuilder, after_sums: Container[Term], shape: Shape, dtype: torch.dtype) -> None:
        self._builder, self._after_sums, self._shape = builder, after_sums, shape
        self._dtype = torch.promote_types(dtype, torch.float32)
        self._written: dict[Hashable, Value] = {}

    def of_sum(self, term: Term, count: sizes.Size = 1) -> Value:
        """The sum of so many values of a term that is a sum itself."""
        builder, summand, reshapes = self._builder, term.operands[0].term, list[Term]()
        if summand in self._after_sums:
            return self._of(summand, count * math.prod(term.summed))
        while summand not in builder.members and summand.op == "reshape":
            summand, reshapes = summand.operands[0].term, [*reshapes, summand]
        if summand not in builder.members or not builder.members[summand].value.is_matrix:
            raise Outside
        return builder.passing(builder.emit("sum", [builder.whole(summand)], self._dtype, self._shape), reshapes)

    def _of(self, term: Term, count: sizes.Size) -> Value:
        if (key := (term, sizes.symbolic(count))) not in self._written:
            self._written[key] = self._write(term, count)
        return self._written[key]

    def _write(self, term: Term, count: sizes.Size) -> Value:
        if sizes.equal(count, 0):  # a sum of nothing is zero, even if what scales its terms is NaN
            raise Outside
        if not term.sizes:
            return self._apply("mul", [self._scalar(term), self._builder.size(count)])
        if term not in self._after_sums:
            if self._shape or term not in self._builder.members or not sizes.equal(math.prod(term.sizes), count):
                raise Outside
            return self._builder.emit("sum", [self._builder.whole(term)], self._dtype, ())
        if term.op == "sum":
            return self.of_sum(term, count)
        operands = [x.term for x in term.operands]
        if term.op in ("add", "sub", "neg", "detach"):
            return self._added(term.op, [self._of(x, count) for x in operands])
        factors = [x for x in (operands if term.op == "mul" else operands[1:]) if not x.sizes]
        if term.op not in ("mul", "div") or not factors or factors[0].detail == constant(0):
            raise Outside
        return self._apply(term.op, [self._of(x, count) if x.sizes else self._scalar(x) for x in operands])

    def _added(self, function: str, totals: list[Value]) -> Value:
        builder = self._builder
        summed = [each.operands[0] for each in map(builder.definition, totals) if each and each.op == "sum"]
        if len(summed) < 2 or summed[0].shape != summed[1].shape:
            return self._apply(function, totals)
        # Two large sums may cancel, as in log q - log p. Their terms then lose less.
        terms = builder.apply(function, summed, self._dtype, summed[0].shape)
        return builder.emit("sum", [terms], self._dtype, self._shape)

    def _scalar(self, term: Term) -> Value | str:
        return _operand(self._builder, Indexed(term, ()), (), self._shape)

    def _apply(self, function: str, operands: Sequence[Value | str]) -> Value:
        return self._builder.apply(function, operands, self._dtype, self._shape)
