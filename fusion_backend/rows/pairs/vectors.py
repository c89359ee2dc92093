"""Takes a sample's vectors apart into the tensors and the lookups that they are joined from."""

import functools
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

import torch
from torch import fx

from ...graph import sizes
from ...index.axes import Axes, Axis, Index, extent
from ...index.element import Element
from ...index.terms import Term
from ...index.uses import between
from ...index.view import View
from ...match.search import Search
from ..regions.tables import Lookup, as_lookup, can_wait


class Part(NamedTuple):
    """Some neighbouring vectors of each sample."""

    element: Element
    along: Axes  # count through their values
    lookup: Lookup | None = None


class Vectors:
    """Those that the node `end` is computed from. It alone has to need what the match does not read from memory."""

    def __init__(self, search: Search, end: fx.Node, top: Term, batch: Axes, size: sizes.Size) -> None:
        """`top` is the last term on the way to `end`."""
        self._search, self._end, self._top, self._batch, self._size = search, end, top, batch, size

    def parts(self, x: Element, count: Axes, size: Axes) -> list[Part]:
        """`count` runs through the vectors of x, and `size` through the values of each."""
        parts = [Part(x, (*count, *size))]
        while (finer := list(self._finer(parts, size))) != parts:
            parts = finer
        way = self.way(parts)
        dtype = functools.reduce(torch.promote_types, (self.view(part).dtype for part in parts))
        found = [part._replace(lookup=self._lookup(part, dtype, way)) for part in parts]
        stored = {part.element.term for part in found if not part.lookup}
        return [part._replace(lookup=None) if part.element.term in stored else part for part in found]

    def view(self, part: Part) -> View:
        view = part.element.view(self._batch, part.along)
        assert view is not None
        return view

    def way(self, parts: Sequence[Part]) -> set[Term]:
        """The terms after the parts."""
        return between([self._top], {part.element.term for part in parts})

    def is_private(self, term: Term, way: Set[Term]) -> bool:
        """Whether each use of it leads to the end, through those terms alone. A hook or a write is a use too."""
        search, seen = self._search, {holder.node for holder in (*term.holders, *term.repeaters)}
        if self._end in seen:
            return True
        pending = list(seen)
        for node in pending:
            for user in search.live.intersection(node.users) - seen - {self._end}:
                if (value := search.terms.computed.get(user)) is None or value.term not in way:
                    return False
                seen.add(user)
                pending.append(user)
        return True

    def _finer(self, parts: Sequence[Part], size: Axes) -> Iterator[Part]:
        way = self.way(parts)
        for part in parts:
            pieces = self._pieces(part, size) if self.is_private(part.element.term, way) else []
            yield from pieces if pieces and all(map(self._is_readable, pieces)) else [part]

    def _pieces(self, part: Part, size: Axes) -> list[Part]:
        """Of a `cat` or a `stack` of vectors, or of a `cat` that is cut into vectors afterwards."""
        x, along, _ = part
        count = tuple(axis for axis in along if axis not in size)
        if count and count != along and (pieces := x.pieces(count)):
            return [Part(piece, (*own, *size)) for piece, own in pieces]
        return [Part(piece, own) for piece, own in x.pieces(along) or ()]

    def _is_readable(self, part: Part) -> bool:
        view = part.element.view(self._batch, part.along)
        is_whole = view and view.stored and sizes.equal(view.shape[1], extent(part.along))
        return bool(is_whole) and sizes.quotient(extent(part.along), self._size) is not None

    def _lookup(self, part: Part, dtype: torch.dtype, way: Set[Term]) -> Lookup | None:
        """If the part is all rows of a lookup, in their order."""
        search, term = self._search, part.element.term
        if not term.holders or not (found := as_lookup(search.trace, (holder := term.holders[0]).node)):
            return None
        axes, table = [Axis(sizes.simplified(size)) for size in term.sizes], search.trace.meta[found.table]
        in_order = [axis for _, axis in sorted(zip(holder.dims, axes, strict=True), key=lambda pair: pair[0])]
        rows = Element(term, [Index.over([axis]) for axis in axes]).view(in_order)
        fits = rows == part.element.view((*self._batch, *part.along)) and sizes.equal(table.shape[1], self._size)
        is_free = can_wait(found, self._top.stretch, search) and self.is_private(term, way)
        return found if fits and is_free and table.dtype == dtype and sizes.equal(table.strides[1], 1) else None
