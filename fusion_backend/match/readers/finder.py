"""Asks a reader about each tensor of a graph, the latest first, so that a match is met at its end."""

from collections.abc import Set

from torch import fx

from ...graph import sizes
from ...graph.naming import describe
from ...index.axes import Axis, Index
from ...index.element import VIEWS, Element, memory_order
from ...index.terms import Term
from ...index.view import View
from ..search import Search
from .match import ReaderMatch, is_replaceable, sources
from .pattern import ReaderPattern, Reading, Root


def find_readings(pattern: ReaderPattern, search: Search) -> list[ReaderMatch]:
    return _Finder(pattern, search).matches


class _Finder:
    def __init__(self, pattern: ReaderPattern, search: Search) -> None:
        self.matches: list[ReaderMatch] = []
        self._pattern, self._search = pattern, search
        self._read: set[Term] = set()  # by its matches
        self._gone = set(search.terms.all) - search.free_terms()  # what matches replace, or alone need
        self._declined: set[Term] = set()
        self._refused: list[tuple[ReaderMatch, fx.Node, str]] = []
        for term in reversed(search.terms.all):
            if term not in self._gone and term.dtype.is_floating_point and is_replaceable(term):
                self._match_at(term)
        for match, node, reason in self._refused:
            if any(term.op not in VIEWS for term in match.claims - self._gone - self._declined):
                search.miss(pattern.family, node, reason)

    def _match_at(self, term: Term) -> None:
        pattern, search = self._pattern, self._search
        axes, meta = [Axis(sizes.simplified(size)) for size in term.sizes], term.holders[0].meta
        if any(sizes.example(axis.size) == 0 for axis in axes):
            return
        index = [Index.over([axis]) for axis in axes]
        element, ordered = Element(term, index), tuple(axes[i] for i in memory_order(term))
        for reading in pattern.read(Root(element, ordered, meta.dtype, meta.device, meta.requires_grad)):
            if isinstance(reading, str):
                if element.term is term or not sources(element.term):  # or it is asked about without the view, too
                    search.miss(pattern.family, element.term.node, reading)
                continue
            root = _checked(reading, View.of(term, index, reading.groups))
            match = ReaderMatch(pattern, reading, root, search.schedule)
            if not self._gone.isdisjoint(match.inner):
                continue
            if problem := match.problem(search.schedule, self._outside_use):
                self._refused.append((match, element.term.node, problem))
            elif not search.declines(match):
                return self._keep(match)
            elif element.term not in self._declined:
                self.matches.append(match)
                self._declined |= match.claims

    def _keep(self, match: ReaderMatch) -> None:
        self.matches.append(match)
        self._read |= match.reads
        self._gone |= match.claims
        for term in sorted(match.inner, key=lambda term: -term.serial):
            if not self._outside_use(term, set()):
                self._gone.add(term)

    def _outside_use(self, term: Term, inside: Set[Term]) -> str | None:
        users = (user.node for user in term.users if user not in inside and user not in self._gone)
        return next(map(describe, (*term.readers, *users)), "another match" if term in self._read else None)


def _checked(reading: Reading, root: View | None) -> View:
    if root is None or not all(view.is_whole for view in (root, *reading.others)):
        raise ValueError(f"a reading has to give whole tensors, and {reading.summary!r} does not")
    if not all(view.stored for view in (*reading.inputs, *reading.others)):
        raise ValueError(f"a reading can only name stored tensors, and {reading.summary!r} names another")
    return root
