"""Adds to a draft the sums of its layers' results, and the pointwise code that follows those sums.

A sum of sums becomes one sum of the layer's result, if only additions and scalings come between the two.
"""

from __future__ import annotations

import functools
from collections.abc import Set
from typing import NamedTuple

from ..expression.expression import constant
from ..expression.functions import FUNCTIONS
from ..graph import sizes
from ..index.axes import Axes, Axis, extent
from ..index.terms import Indexed, Term
from .draft import Draft, Member, Unreadable
from .sources import ENDING, Computed, Count, Pointwise, Product, Read, Source, Sum
from .term_queue import Queue

_SIDES = "rows", "columns"


class _Summed(NamedTuple):
    """A value of the network, with the axes that sums have left of its rows and of its columns."""

    source: Computed
    axes: tuple[Axes, Axes]
    intact: frozenset[str]  # the sides that no sum has touched

    @property
    def kept(self) -> str | None:
        """As for an `Ending`, or None if a side is only partly summed."""
        left = [side for side, axes in zip(_SIDES, self.axes, strict=True) if axes]
        return "" if not left else left[0] if len(left) == 1 and left[0] in self.intact else None


def add_endings(draft: Draft, sums: Set[Term], free: Set[Term]) -> None:
    """Of the sums of the layers' results, only those in `sums` are taken."""
    _Endings(draft).add(sums, free)


class _Endings:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._found: dict[Term, tuple[Member, frozenset[str]]] = {}

    def add(self, sums: Set[Term], free: Set[Term]) -> None:
        draft = self._draft
        queue = Queue(term for term in sums if term in free and _summand(term)[0] in draft.members)
        for term in queue:
            if term not in free:
                continue
            x = Indexed(term, tuple(Axis(sizes.simplified(size)) for size in term.sizes))
            try:
                found = self._sum(x) if term.op == "sum" else self._pointwise(x)
            except Unreadable:
                continue
            if draft.can_run(found.source, term):
                member = Member.of(found.source, x, *found.axes)
                self._found[term] = member, found.intact
                draft.skipped |= {term, *(_summand(term)[1] if term.op == "sum" else ())}
                if found.kept is not None:
                    draft.members[term] = member
                queue.extend(term.users)

    def _known(self, x: Indexed) -> _Summed:
        member, intact = self._found.get(x.term) or (self._draft.members[x.term], frozenset(_SIDES))
        return _Summed(member.source, member.axes(x.axes), intact)

    def _sum(self, x: Indexed) -> _Summed:
        summed = tuple(Axis(sizes.simplified(size)) for size in x.term.summed)
        (operand,) = x.operands(summed)
        if operand.term not in self._found and operand.term not in self._draft.members:  # but a reshape of one
            source = self._draft.members[_summand(x.term)[0]].source
            return _Summed(Sum(x.term, source, ""), ((), ()), frozenset())
        inner = self._known(operand)
        rows, columns = (tuple(axis for axis in axes if axis not in summed) for axes in inner.axes)
        touched = {side for side, axes in zip(_SIDES, inner.axes, strict=True) if not set(summed).isdisjoint(axes)}
        outer = _Summed(inner.source, (rows, columns), inner.intact - touched)
        return outer._replace(source=_total(inner.source, x.term, outer.kept, Count(extent(summed))))

    def _pointwise(self, x: Indexed) -> _Summed:
        if x.term.op not in FUNCTIONS:
            raise Unreadable
        own = {y: self._known(y) for y in x.operands() if y.term in self._found}
        first, *others = own.values()
        if any((other.axes, other.kept) != (first.axes, first.kept) for other in others):
            raise Unreadable
        axes = tuple(axis for side in first.axes for axis in side)
        if len(axes) != len(x.axes):
            raise Unreadable

        def operand(y: Indexed) -> Source:
            if y in own:
                return own[y].source
            if y.term.op == "const":
                return str(y.term.detail)
            if y.term.op == "size" and sizes.is_arithmetic(y.term.summed[0]):
                return Count(y.term.summed[0])
            if y.term.op in FUNCTIONS and not y.term.holders:  # such as the product in `torch.add(a, b, alpha=2)`
                return Pointwise(y.term, None, y.term.op, tuple(map(operand, y.operands())))
            if y.term in self._draft.members or not y.term.dtype.is_floating_point or 0 < len(y.axes) < len(axes):
                raise Unreadable
            return self._draft.read(y, [axes] if y.axes else [])

        source = Pointwise(x.term, ENDING, x.term.op, tuple(map(operand, x.operands())))
        return _Summed(source, first.axes, first.intact.intersection(*(other.intact for other in others)))


def _summand(term: Term) -> tuple[Term, list[Term]]:
    """What a sum adds up. If it is over all axes, then without the reshapes in front of it, which are given too."""
    summand, reshapes = term.operands[0].term, list[Term]()
    while summand.op == "reshape" and not term.sizes:
        summand, reshapes = summand.operands[0].term, [*reshapes, summand]
    return summand, reshapes


def _total(root: Computed, term: Term, kept: str | None, count: Count) -> Computed:
    """The sum of `count` values of the root, in terms of sums of the layers' results."""

    @functools.cache
    def varies(x: Source) -> bool:
        if isinstance(x, Sum):
            return x.kept != ""
        if isinstance(x, Pointwise) and x.layer in (ENDING, None):
            return any(map(varies, x.operands))
        return isinstance(x, Computed) or (isinstance(x, Read) and bool(x.groups))

    @functools.cache
    def total(x: Source) -> Computed:
        if not varies(x):
            return Pointwise(term, ENDING, "mul", (x, count))
        if isinstance(x, Sum):
            return Sum(term, x.value, kept)
        if not isinstance(x, Computed) or x.layer is None:
            raise Unreadable
        if isinstance(x, Product) or x.layer != ENDING:
            return Sum(term, x, kept)
        varying = [varies(y) for y in x.operands]
        if x.function in ("add", "sub", "neg", "detach"):
            totals = tuple(map(total, x.operands))
            values = tuple(y.value for y in totals if isinstance(y, Sum))
            # Two large sums may cancel, as in log q - log p. Their terms then lose less.
            if len(values) == 2 and values[0].layer == values[1].layer:
                return Sum(term, Pointwise(term, values[0].layer, x.function, values), kept)
            return Pointwise(term, ENDING, x.function, totals)
        scales = (x.function == "mul" and not all(varying)) or (x.function == "div" and not varying[1])
        if not scales or constant(0) in x.operands:
            raise Unreadable
        return Pointwise(term, ENDING, x.function, tuple(total(y) if varies(y) else y for y in x.operands))

    return total(root)
