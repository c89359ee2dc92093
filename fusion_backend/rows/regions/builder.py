"""A region while it grows: its program so far, the terms that this computes, and the tensors that it reads."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence, Set
from typing import Any, NamedTuple

import numpy
import torch
from torch import fx

from ...expression.expression import constant
from ...graph import sizes
from ...graph.effects import Schedule
from ...index.axes import Axes, extent
from ...index.terms import Holder, Indexed, Term
from ...index.view import View
from ..columns import emit_table
from ..ir import ANY, ROWS, Emitter, Instruction, Shape, Value
from .products import with_axes

MIXES_ROWS = "it works across the rows"


class Outside(Exception):
    """A term cannot join the region. The message, if any, is a reason for the report."""


class Row(NamedTuple):
    """Columns of a matrix, arranged along some axes."""

    value: Value
    axes: Axes
    view: numpy.ndarray | None = None  # the column at each place, unless it has them all in order

    @property
    def places(self) -> numpy.ndarray:
        """Ask only once it is known to be narrow."""
        return numpy.arange(self.value.width).reshape(lengths(self.axes)) if self.view is None else self.view

    def along(self, axes: Axes) -> numpy.ndarray:
        """Its places, broadcast to these axes, which include its own."""
        own = self.places.transpose([self.axes.index(axis) for axis in axes if axis in self.axes])
        return numpy.broadcast_to(own[tuple(slice(None) if x in self.axes else None for x in axes)], lengths(axes))


class Member(NamedTuple):
    """A term that the region computes, with the places of its axes. A view shares the value of what it views."""

    value: Value
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    view: numpy.ndarray | None = None  # as in `Row`
    is_view: bool = False

    def axes(self, labels: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return tuple(labels[i] for i in self.rows), tuple(labels[i] for i in self.columns)


class Read(NamedTuple):
    """A tensor of the graph, with one dim for each group of axes. In an ensemble, the first may be the networks."""

    x: Indexed
    groups: tuple[Axes, ...]
    holder: Holder


class LookedUp(NamedTuple):
    """What a term is, if it has rows of a table."""

    table: Indexed  # by its dims
    places: Indexed  # by the term's axes
    features: tuple[int, ...]  # the term's axis along each row, unless that has one value
    attributes: dict[str, Any]  # of a `lookup`


class Scope(NamedTuple):
    """What all regions of one search have in common."""

    schedule: Schedule
    free: Set[Term]
    wanted: Set[Term]  # pointwise terms that a map computes itself, and does not read
    ops: Collection[str]
    is_product: Callable[[Term], bool]
    hidden: Set[fx.Node]  # inside other matches
    lookup_of: Callable[[Term], LookedUp | None]
    inlined: Set[Term]  # what earlier regions compute for themselves
    positions: Set[Term]  # which only a lookup may compute, if it takes both its places and its weights from them


class RegionBuilder(Emitter):
    """What a failed attempt has emitted is dead code, so only `admit` changes the region."""

    def __init__(self, scope: Scope, start: fx.Node, device: torch.device, rows: Axes, networks: Axes = ()) -> None:
        """In an ensemble, the rows of all members begin with an axis for the `networks`."""
        super().__init__()
        self.scope, self.start, self.device = scope, start, device
        self.slot = scope.schedule.slot(start)
        self.ensemble = width_of(networks) if networks else None
        self.sizes = [extent(rows[len(networks) :])]
        self.precision = ""  # until it has a product
        self.first_factors: frozenset[Value] = frozenset()  # the inputs with rows that its first product is of
        self.takes_any_layer = False  # whether other products of its inputs may join too
        self.layers = 0  # products, and whatever else the pattern was asked about
        self.widest = 0  # of the values that it may move along their rows, while it adds the present layer
        self.moves_columns = False  # whether it has relied on that
        self.is_cut = False  # whether the pattern has refused it a layer
        self.members: dict[Term, Member] = {}
        self.passed: set[Term] = set()  # what it computes or looks through, but cannot give
        self.inlined: dict[Hashable, Value] = {}  # the values of code on its inputs alone
        self.reasons: dict[Term, str] = {}  # why a term that follows a member is none
        self.seeds: set[Term] = set()  # products of inputs alone that may join: twins, and those of its derivatives
        self.reads: dict[Value, Read] = {}
        self.drawn: dict[Value, View] = {}  # the noise behind each `rand`
        self.rng = self.value(torch.int64, ())
        self._inputs: dict[Hashable, Value] = {}
        self._arranged: dict[tuple[Value, tuple[int, ...]], Value] = {}
        self._unadmitted: dict[Value, tuple[Instruction, list[Term]]] = {}  # with the terms that each stands for

    def copy(self) -> RegionBuilder:
        other = copy.copy(self)
        for name, part in vars(self).items():
            if isinstance(part, dict | list | set):
                setattr(other, name, part.copy())
        other.slot = self.slot.copy()
        return other

    def add(self, instruction: Instruction) -> Value:
        if instruction.op not in self.scope.ops:
            raise Outside(f"the pattern has no {instruction.op}")
        self._unadmitted[instruction.result] = instruction, []
        return super().add(instruction)

    def definition(self, x: Value) -> Instruction | None:
        """That of a value which was emitted for the term that is being added."""
        return self._unadmitted[x][0] if x in self._unadmitted else None

    def passing(self, value: Value, terms: Iterable[Term]) -> Value:
        """Notes that a value also stands for these terms."""
        (self._unadmitted[value][1].extend if value in self._unadmitted else self.passed.update)(terms)
        return value

    def behind(self, value: Value) -> set[Value]:
        """The value and all that it is computed from, as far back as the inputs and the members."""
        found, pending = set[Value](), [value]
        while pending:
            if (x := pending.pop()) not in found:
                found.add(x)
                pending += self._unadmitted[x][0].operands if x in self._unadmitted else ()
        return found

    def admit(self, x: Indexed, value: Value, rows: Axes, columns: Axes, view: Row | None = None) -> None:
        """Makes the term a member, if there is a time at which the region can compute it too."""
        if value.shape:
            self.apart(rows)
        new = self.behind(value)
        if view is None or value in self._unadmitted:
            self.run_before(x.term, [self.reads[y].holder for y in new if y in self.reads])
        own = tuple(map(x.axes.index, rows)), tuple(map(x.axes.index, columns))
        self.members[x.term] = Member(value, *own, view.view if view else None, view is not None)
        self.passed.update(term for y in new if y in self._unadmitted for term in self._unadmitted.pop(y)[1])

    def run_before(self, term: Term, read: Iterable[Holder] = ()) -> None:
        after, writes = self.scope.schedule.around(self.scope.schedule.stretch[self.start], read)
        if not self.slot.narrow(after, [term.node, *(holder.node for holder in term.producers), *writes]):
            raise Outside("it needs a value that is computed outside the region, from one of its results")

    def row(self, x: Indexed, rows: Axes) -> Row:
        """That of a member, which has to have these rows."""
        member = self.members[x.term]
        own, columns = member.axes(x.axes)
        if own != rows or not member.value.is_matrix:
            raise Outside(MIXES_ROWS)
        return Row(member.value, columns, member.view)

    def whole(self, term: Term) -> Value:
        """The value of a member that is a matrix, with its columns in their order."""
        x = with_axes(term)
        rows, columns = self.members[term].axes(x.axes)
        return self.arranged(self.row(x, rows), columns)

    def arranged(self, row: Row, columns: Axes) -> Value:
        """A value with one column for each place along these axes."""
        if not set(row.axes) <= set(columns):
            raise Outside(MIXES_ROWS)
        if row.view is None and row.axes == columns:
            return row.value
        self.require_narrow((x := row.value).width, width_of(columns))
        if (places := tuple(row.along(columns).ravel().tolist())) == tuple(range(x.width)):
            return x
        if (x, places) not in self._arranged:
            self._arranged[x, places] = self._take(x, places)
        return self._arranged[x, places]

    def _take(self, x: Value, places: tuple[int, ...]) -> Value:
        if x.dtype == torch.bool:
            taken = self._take(self.apply("real", [x], torch.float32, x.shape), places)
            return self.apply("ne", [taken, constant(0)], torch.bool, taken.shape)
        if places == tuple(range(places[0], places[0] + len(places))):
            return self.emit("slice", [x], x.dtype, (ROWS, len(places)), start=places[0])
        return emit_table(self, x, [[place] for place in places])

    def require_narrow(self, *widths: int) -> None:
        """For moving values along rows of these widths."""
        if not self.widest:
            raise Outside("a region that took it would be slower, or beyond the kernels' limits")
        if not 0 < min(widths) <= max(widths) <= self.widest:
            raise Outside(
                f"it needs rows of {max(widths)} values, and a region moves values along {self.widest} at most"
            )
        self.moves_columns = True

    def apart(self, rows: Axes) -> tuple[Axes, Axes]:
        """The axis of an ensemble's networks, and those of each network's rows."""
        if self.ensemble and not (rows and sizes.equal(rows[0].size, self.ensemble)):
            raise Outside("it works across the networks of an ensemble")
        return rows[: bool(self.ensemble)], rows[bool(self.ensemble) :]

    def read(self, x: Indexed, groups: Sequence[Axes], by_rows: bool = False, networks: Axes = ()) -> Value:
        """An input, with one dim for each group. A mask is read as zeros and ones."""
        holder = self.holder(x.term)
        shape = tuple(ROWS if by_rows and i == 0 else int(extent(axes)) for i, axes in enumerate(groups))
        groups = [networks, *groups] if set(networks) & set(x.axes) else groups
        places = tuple(tuple(x.axes.index(a) if a in x.axes else None for a in axes) for axes in groups)
        key = holder, shape, places, tuple(sizes.symbolic(axis.size) for axes in groups for axis in axes)
        if key not in self._inputs:
            dtype = torch.float32 if holder.meta.dtype == torch.bool else holder.meta.dtype
            self._inputs[key] = self.value(dtype, shape)
            self.reads[self._inputs[key]] = Read(x, tuple(groups), holder)
        return self._inputs[key]

    def read_table(self, x: Indexed, height: Axes, features: Axes) -> Value:
        holder = self.holder(x.term)
        if (key := (holder, ANY, x.axes.index(height[0]))) not in self._inputs:
            self._inputs[key] = self.value(holder.meta.dtype, (ANY, width_of(features)))
            self.reads[self._inputs[key]] = Read(x, (height, features), holder)
        return self._inputs[key]

    def multiply(
        self, x: Value, weight: Indexed, columns: Axes, summed: Axes, dtype: torch.dtype, networks: Axes = ()
    ) -> Value:
        """The product in `dtype` of a matrix, whose columns are the `summed` axes, and a weight."""
        operands = [self.read(weight, [columns, summed], networks=networks), x]
        return self.emit("matmul", operands, torch.promote_types(dtype, torch.float32), matrix(columns))

    def size(self, size: sizes.Size) -> Value | str:
        if isinstance(size := sizes.simplified(size), int):
            return constant(size)
        return self.emit("size", [], torch.float32, (), index=self.place_of(size))

    def place_of(self, size: sizes.Size) -> int:
        """Among the sizes that a call brings."""
        place = next((i for i, known in enumerate(self.sizes) if sizes.equal(known, size)), len(self.sizes))
        if place == len(self.sizes):
            self.sizes.append(size)
        return place

    def holder(self, term: Term) -> Holder:
        """A tensor that still has the term's values when the region starts."""
        schedule = self.scope.schedule
        for holder in term.holders:
            _, later = schedule.writes_around(holder.meta.storage, holder.version)
            is_intact = all(schedule.position[write] > schedule.position[self.start] for write in later)
            if holder.meta.device == self.device and is_intact and holder.node not in self.scope.hidden:
                return holder
        raise Outside("it reads a value that the region cannot get at")


def lengths(axes: Axes) -> list[int]:
    if sizes.symbols(axis.size for axis in axes):
        raise Outside("its widths change from call to call")
    return [int(extent([axis])) for axis in axes]


def width_of(columns: Axes) -> int:
    return math.prod(lengths(columns))


def matrix(columns: Axes) -> Shape:
    return ROWS, width_of(columns)
