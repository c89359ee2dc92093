"""A region while it grows: its program so far, the terms that this computes, and the tensors that it reads."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Hashable, Iterable, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import fx

from ...expression.expression import constant
from ...expression.functions import FUNCTIONS
from ...graph import sizes
from ...graph.effects import Schedule
from ...index.axes import Axes, Index, extent
from ...index.terms import Holder, Indexed, Term
from ...index.view import View
from ..ir import ROWS, Emitter, Instruction, Shape, Value

_INLINED_DEPTH = 6


class Outside(Exception):
    """A term cannot join the region. The message, if any, is a reason for the report."""


class Member(NamedTuple):
    """A term that the region computes, with the places of its axes. A reshape shares the value of what it views."""

    value: Value
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    is_view: bool = False

    def axes(self, labels: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return tuple(labels[i] for i in self.rows), tuple(labels[i] for i in self.columns)


class Read(NamedTuple):
    """A tensor of the graph, with one dim for each group of axes."""

    x: Indexed
    groups: tuple[Axes, ...]
    holder: Holder


class Scope(NamedTuple):
    """What all regions of one search have in common."""

    schedule: Schedule
    free: Set[Term]
    wanted: Set[Term]  # pointwise terms that a map computes itself, and does not read
    ops: Collection[str]
    hidden: Set[fx.Node]  # inside other matches


class RegionBuilder(Emitter):
    """What a failed attempt has emitted is dead code, so only `admit` changes the region."""

    def __init__(self, scope: Scope, start: fx.Node, device: torch.device, rows: sizes.Size) -> None:
        super().__init__()
        self.scope, self.start, self.device = scope, start, device
        self.slot = scope.schedule.slot(start)
        self.sizes = [rows]
        self.precision = ""  # until it has a product
        self.first_factors: tuple[Value, ...] = ()  # what its first product multiplies, apart from the weight
        self.layers = 0  # products, and whatever else the pattern was asked about
        self.members: dict[Term, Member] = {}
        self.passed: set[Term] = set()  # what it computes or looks through, but cannot give
        self.reads: dict[Value, Read] = {}
        self.drawn: dict[Value, View] = {}  # the noise behind each `rand`
        self.rng = self.value(torch.int64, ())
        self._inputs: dict[Hashable, Value] = {}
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
            raise Outside
        self._unadmitted[instruction.result] = instruction, []
        return super().add(instruction)

    def definition(self, x: Value) -> Instruction | None:
        """That of a value which was emitted for the term that is being added."""
        return self._unadmitted[x][0] if x in self._unadmitted else None

    def passing(self, value: Value, terms: Iterable[Term]) -> Value:
        """Notes that a new value also stands for these terms."""
        self._unadmitted[value][1].extend(terms)
        return value

    def admit(self, x: Indexed, value: Value, rows: Axes, columns: Axes) -> None:
        """Makes the term a member, if there is a time at which the region can compute it too."""
        new, pending = set[Value](), [value]
        while pending:
            if (y := pending.pop()) not in new:
                new.add(y)
                pending += self._unadmitted[y][0].operands if y in self._unadmitted else ()
        self.run_before(x.term, [self.reads[y].holder for y in new if y in self.reads])
        self.members[x.term] = Member(value, tuple(map(x.axes.index, rows)), tuple(map(x.axes.index, columns)))
        self.passed.update(term for y in new if y in self._unadmitted for term in self._unadmitted.pop(y)[1])

    def run_before(self, term: Term, read: Iterable[Holder] = ()) -> None:
        after, writes = self.scope.schedule.around(self.scope.schedule.stretch[self.start], read)
        if not self.slot.narrow(after, [term.node, *(holder.node for holder in term.producers), *writes]):
            raise Outside

    def member(self, x: Indexed, rows: Axes, columns: Axes) -> Value | None:
        """The value of a member, which has to have these axes."""
        if (member := self.members.get(x.term)) and member.axes(x.axes) != (rows, columns):
            raise Outside
        return member.value if member else None

    def operand(self, x: Indexed, rows: Axes, columns: Axes, depth: int = 0) -> Value | str:
        """What a map with these axes reads for the term. It broadcasts to them, or is the text of a constant."""
        term, shape = x.term, matrix(columns)
        if term.op == "const":
            return str(term.detail)
        if term.op == "noise":
            # What is inlined may also be computed elsewhere, where it would get other noise.
            view = View.of(term, [Index.over([axis]) for axis in x.axes], [rows, columns])
            if depth or view is None or len(x.axes) < len(rows + columns):
                raise Outside
            noise = self.emit("rand", [self.rng], torch.float32, shape, stream=len(self.drawn))
            self.drawn[noise] = view
            return noise
        if value := self.member(x, rows, columns):
            return value
        unstored = not term.holders and term.op in FUNCTIONS  # such as addmm's scaled addend
        if term in self.scope.free and (unstored or (term in self.scope.wanted and depth < _INLINED_DEPTH)):
            with contextlib.suppress(Outside):
                operands = [self.operand(y, rows, columns, depth + 1) for y in x.operands()]
                return self.passing(self.apply(term.op, operands, term.dtype, shape), [term])
        groups = [axes if set(axes) & set(x.axes) else () for axes in (rows, columns)]
        # Such a table, as of rotary embeddings, would have to be written out for every row and every head.
        if groups[0] and not set(groups[1]) <= set(x.axes):
            raise Outside
        rank = 2 if groups[0] else min(2, len(self._holder(term).meta.shape))  # a view would cost each call host time
        value = self.read(x, groups[2 - rank :], by_rows=rank == 2 and groups[0] == rows)
        return self.apply("ne", [value, constant(0)], torch.bool, shape) if term.dtype == torch.bool else value

    def read(self, x: Indexed, groups: Sequence[Axes], by_rows: bool = False) -> Value:
        """An input, with one dim for each group. A mask is read as zeros and ones."""
        holder = self._holder(x.term)
        shape = tuple(ROWS if by_rows and i == 0 else int(extent(axes)) for i, axes in enumerate(groups))
        places = tuple(tuple(x.axes.index(a) if a in x.axes else None for a in axes) for axes in groups)
        key = holder, shape, places, tuple(sizes.symbolic(axis.size) for axes in groups for axis in axes)
        if key not in self._inputs:
            dtype = torch.float32 if holder.meta.dtype == torch.bool else holder.meta.dtype
            self._inputs[key] = self.value(dtype, shape)
            self.reads[self._inputs[key]] = Read(x, tuple(groups), holder)
        return self._inputs[key]

    def size(self, size: sizes.Size) -> Value | str:
        if isinstance(size := sizes.simplified(size), int):
            return constant(size)
        index = next((i for i, known in enumerate(self.sizes) if sizes.equal(known, size)), len(self.sizes))
        if index == len(self.sizes):
            self.sizes.append(size)
        return self.emit("size", [], torch.float32, (), index=index)

    def _holder(self, term: Term) -> Holder:
        """A tensor that still has the term's values when the region starts."""
        schedule = self.scope.schedule
        for holder in term.holders:
            _, later = schedule.writes_around(holder.meta.storage, holder.version)
            is_intact = all(schedule.position[write] > schedule.position[self.start] for write in later)
            if holder.meta.device == self.device and is_intact and holder.node not in self.scope.hidden:
                return holder
        raise Outside


def matrix(columns: Axes) -> Shape:
    return ROWS, int(extent(columns))
