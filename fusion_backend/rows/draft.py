"""A network while it grows: the terms that it computes, and how it computes each from what it reads."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from ..expression.expression import constant
from ..expression.functions import ROUNDINGS
from ..graph import sizes
from ..graph.effects import Schedule, Slot
from ..index.axes import Axes, Axis, Index, extent
from ..index.terms import Indexed, Term
from ..index.view import View
from ..match.formulas.formula import Formula
from .products import Fit, role_names
from .sources import Computed, Drawn, Pointwise, Product, Read, Source, new_reads

_INLINED_DEPTH = 6


class Member(NamedTuple):
    """A term that the network computes, with the places of its axes. Reshapes share what they are views of."""

    source: Computed
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @staticmethod
    def of(source: Computed, x: Indexed, rows: Axes, columns: Axes) -> Member:
        return Member(source, tuple(map(x.axes.index, rows)), tuple(map(x.axes.index, columns)))

    def axes(self, labels: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return tuple(labels[i] for i in self.rows), tuple(labels[i] for i in self.columns)


class Unreadable(Exception):
    """The network can neither compute nor read a tensor in the form in which it is needed."""


@dataclass
class Draft:
    """The methods that add a term say whether they could. If not, they change nothing."""

    formula: Formula
    schedule: Schedule
    seed: fx.Node
    device: torch.device
    rows: sizes.Size
    slot: Slot
    wanted: Set[Term] = frozenset()  # pointwise terms that an expression computes itself, and does not read
    layers: list[Product] = field(default_factory=list)
    members: dict[Term, Member] = field(default_factory=dict)
    skipped: set[Term] = field(default_factory=set)  # what layers do not store, such as a `cat` that is read in place
    # What the last layer reads at full size, if it has no product. The source is that layer.
    shared: dict[Term, Member] = field(default_factory=dict)

    @staticmethod
    def empty(formula: Formula, schedule: Schedule, fit: Fit) -> Draft:
        seed = min((term.node for term in fit.inner), key=schedule.position.__getitem__)
        device = fit.stream.term.holders[0].meta.device
        return Draft(formula, schedule, seed, device, extent(fit.rows), schedule.slot(seed))

    def copy(self) -> Draft:
        members, skipped = {**self.members}, {*self.skipped}
        return replace(self, slot=self.slot.copy(), layers=[*self.layers], members=members, skipped=skipped, shared={})

    def add_layer(self, fit: Fit, in_place: bool) -> bool:
        """Without `in_place`, a `cat` is read piece by piece only if the network computes one of the pieces."""
        term, skipped = fit.output.term, set(fit.inner)
        row_role, _, summed_role = role_names(self.formula)
        rows, summed = self._order(fit.stream, fit.rows, fit.summed)
        roles = {**fit.roles, row_role: rows, summed_role: summed}
        try:
            stream = tuple(self._pieces(fit.stream, rows, summed, fit.dtype, in_place, skipped))
            tensors = {
                name: self.read(self._uncast(x, fit.dtype), [roles[role] for role in self.formula.inputs[name].roles])
                for name, x in fit.tensors.items()
            }
        except Unreadable:
            return False
        if self.layers and all(isinstance(piece, Read) for piece in stream) and stream != self.layers[0].stream:
            return False
        product = Product(term, len(self.layers), stream, tensors, fit.precision(self.device), extent(fit.columns))
        if not self._admit(product, fit.output, rows, fit.columns):
            return False
        self.layers.append(product)
        self.skipped |= skipped
        return True

    def add_norm(self, term: Term) -> bool:
        """Starts a layer at a layer norm over the columns of a member."""
        y = Indexed(term, tuple(Axis(sizes.simplified(size)) for size in term.sizes))
        (x, *parameters), (count, eps) = y.operands(), term.detail
        if (member := self.members.get(x.term)) is None:
            return False
        rows, columns = member.axes(x.axes)
        given = {name: p for name, p in zip(("gain", "shift"), parameters, strict=True) if p.axes}
        constants = [float(p.term.detail) if p.term.op == "const" else None for p in parameters if not p.axes]
        neutral = [value for name, value in (("gain", 1), ("shift", 0)) if name not in given]
        whole = len(x.axes) == len(y.axes) and all(set(p.axes) == set(columns) for p in given.values())
        if not whole or set(columns) != set(y.axes[:count]) or constants != neutral:
            return False
        try:
            tensors = {name: self.read(p, [columns]) for name, p in given.items()}
        except Unreadable:
            return False
        norm = Product(
            term, len(self.layers), (member.source,), tensors, self.layers[0].precision, extent(columns), eps
        )
        if admitted := self._admit(norm, y, rows, columns):
            self.layers.append(norm)
        return admitted

    def add_plain_layer(self, x: Indexed, rows: Axes, columns: Axes) -> bool:
        """Starts a layer without a product, at a pointwise term."""
        precision = self.layers[0].precision if self.layers else ""
        self.layers.append(Product(x.term, len(self.layers), (), {}, precision, extent(columns)))
        added = self._add_pointwise(x, rows, columns)
        if not added:
            self.layers.pop()
        return added

    def add_pointwise(self, term: Term) -> bool:
        """Adds the term to the last layer's expression."""
        x = Indexed(term, tuple(Axis(sizes.simplified(size)) for size in term.sizes))
        for y in x.operands():
            member = self.members.get(y.term) or self.shared.get(y.term)
            if member and member.source.layer == len(self.layers) - 1:
                rows, columns = member.axes(y.axes)
                return len(rows) + len(columns) == len(x.axes) and self._add_pointwise(x, rows, columns)
        return False

    def _add_pointwise(self, x: Indexed, rows: Axes, columns: Axes) -> bool:
        last, position = self.layers[-1], self.schedule.position
        if not last.stream and position[x.term.node] < position[self.seed]:
            return False
        try:
            sources = tuple(self._operand(y, rows, columns) for y in x.operands())
        except Unreadable:
            return False
        source = Pointwise(x.term, last.layer, x.term.op, sources)
        if not self._admit(source, x, rows, columns):
            return False
        self.skipped.update(_inlined(source))
        for read in new_reads(source):
            if not last.stream and len(read.value.axes) == len(x.axes):
                self.shared[read.value.term] = Member.of(last, read.value, rows, columns)
        return True

    def add_reshape(self, term: Term) -> bool:
        """A reshape that only regroups the rows and the columns among themselves changes nothing in a layer."""
        (base,) = term.operands
        member = self.members[base.term]
        rows, columns = member.axes(base.axes)
        places, width = tuple(range(len(term.sizes))), math.prod(base.term.sizes[i] for i in member.columns)
        split = next((i for i in range(len(places) + 1) if sizes.equal(math.prod(term.sizes[i:]), width)), None)
        if split is None or rows + columns != tuple(range(len(base.axes))):
            return False
        self.members[term] = Member(member.source, places[:split], places[split:])
        return True

    def can_run(self, source: Computed, term: Term) -> bool:
        """Whether there is a time at which the network can compute this too. If so, it has to run at such a time."""
        after, writes = self.schedule.around(0, (read.holder for read in new_reads(source)))
        return self.slot.narrow(after, [term.node, *(holder.node for holder in term.producers), *writes])

    def _admit(self, source: Computed, x: Indexed, rows: Axes, columns: Axes) -> bool:
        if admitted := self.can_run(source, x.term):
            self.members[x.term] = Member.of(source, x, rows, columns)
        return admitted

    def _order(self, stream: Indexed, rows: Axes, summed: Axes) -> tuple[Axes, Axes]:
        """The rows and the summed axes, in the order in which the network has them already."""
        for x in _parts(stream):
            if x.term in self.members:
                its_rows, its_columns = self.members[x.term].axes(x.axes)
                if set(its_rows) == set(rows):
                    return its_rows, its_columns if set(its_columns) == set(summed) else summed
        return rows, summed

    def _pieces(
        self, x: Indexed, rows: Axes, columns: Axes, dtype: torch.dtype, in_place: bool, skipped: set[Term]
    ) -> Iterator[Source]:
        if member := self.members.get(x.term):
            if member.axes(x.axes) != (rows, columns):
                raise Unreadable
            yield member.source
            return
        whole = self._uncast(x, dtype)
        if whole.term.op in ("cat", "stack") and columns == whole.axes[:1]:
            parts = _parts(whole)
            if any(part.term in self.members for part in parts) or (in_place and all(p.term.holders for p in parts)):
                skipped |= {x.term, whole.term}
                for piece, axes in _split(whole):
                    yield from self._pieces(piece, rows, axes, dtype, in_place, skipped)
                return
        yield self.read(whole, [rows, columns])

    def _uncast(self, x: Indexed, dtype: torch.dtype) -> Indexed:
        """A layer rounds what it multiplies anyway. A cast that another layer might compute is left to that one."""
        if x.term.op == ROUNDINGS.get(dtype):
            (inner,) = x.operands()
            if inner.term.op in ("leaf", "slice", "cat", "stack") and inner.term.holders:
                return inner
        return x

    def _operand(self, x: Indexed, rows: Axes, columns: Axes, depth: int = 0) -> Source:
        if x.term.op == "const":
            return str(x.term.detail)
        if x.term.op == "noise":
            # What is inlined may also be computed elsewhere, where it would get other noise.
            view = View.of(x.term, [Index.over([axis]) for axis in x.axes], [rows, columns])
            if depth or view is None or len(x.axes) < len(rows + columns) or not self.layers[-1].stream:
                raise Unreadable
            return Drawn(view)
        if member := self.members.get(x.term):
            if member.axes(x.axes) != (rows, columns):
                raise Unreadable
            return member.source
        unstored = not x.term.holders and x.term.pointwise and x.term.op != "unknown"  # such as addmm's scaled addend
        if unstored or (x.term in self.wanted and depth < _INLINED_DEPTH):
            with contextlib.suppress(Unreadable):
                operands = tuple(self._operand(y, rows, columns, depth + 1) for y in x.operands())
                return Pointwise(x.term, None, x.term.op, operands)
        groups = [axes if set(axes) & set(x.axes) else () for axes in (rows, columns)]
        # Such a table, as of rotary embeddings, would have to be written out for every row and every head.
        if groups[0] and not set(groups[1]) <= set(x.axes):
            raise Unreadable
        read = self.read(x, groups)
        if not groups[0] and (rank := len(read.holder.meta.shape)) < 2:  # a view would cost host time on every call
            read = self.read(x, groups[2 - rank :])
        return Pointwise(x.term, None, "ne", (read, constant(0))) if x.term.dtype == torch.bool else read

    def read(self, x: Indexed, groups: Sequence[Axes]) -> Read:
        position = self.schedule.position
        for holder in x.term.holders:
            _, later = self.schedule.writes_around(holder.meta.storage, holder.version)
            if holder.meta.device == self.device and all(position[write] > position[self.seed] for write in later):
                arrangement = tuple(
                    tuple(x.axes.index(a) if a in x.axes else (sizes.symbolic(a.size),) for a in axes)
                    for axes in groups
                )
                return Read(x, tuple(groups), holder, arrangement)
        raise Unreadable


def _inlined(source: Pointwise) -> Iterator[Term]:
    for operand in source.operands:
        if isinstance(operand, Pointwise) and operand.layer is None and operand.function == operand.term.op:
            yield operand.term
            yield from _inlined(operand)


def _split(x: Indexed) -> Iterator[tuple[Indexed, Axes]]:
    """The pieces of a "cat" or a "stack", each with an axis of its own in the place of the joined one."""
    for i, piece in enumerate(x.term.operands):
        if 0 in piece.axes:
            length = sizes.simplified(piece.term.sizes[piece.axes.index(0)])
        elif x.term.op == "stack":
            length = 1
        elif x.term.detail[i].is_number:
            length = int(x.term.detail[i])
        else:
            raise Unreadable
        axis = Axis(length)
        yield piece.relabelled((axis, *x.axes[1:])), () if sizes.equal(length, 1) else (axis,)


def _parts(x: Indexed) -> list[Indexed]:
    """`x` and all that it is joined or cast from."""
    inner = x.operands() if x.term.op in ("cat", "stack", *ROUNDINGS.values()) else []
    return [x, *(part for y in inner for part in _parts(y))]
