"""Asks a reader about each tensor of a graph, the latest first, so that a match is met at its end."""

from collections.abc import Callable

from torch import fx

from ...graph import sizes
from ...graph.effects import Schedule
from ...graph.naming import describe, source_of
from ...index.axes import Axis, Index
from ...index.element import VIEWS, Element, memory_order
from ...index.terms import Term, Terms
from ...index.view import View
from ...report import Miss
from .match import ReaderSite, is_replaceable, sources
from .pattern import ReaderPattern, Reading, Root


class ReaderMatcher:
    """Finds and schedules the sites of all readers. One that is declined as slower leaves its terms to others."""

    def __init__(self, schedule: Schedule, veto: Callable[[ReaderSite], str]) -> None:
        self.sites: dict[ReaderSite, str] = {}  # with the reason why each is not rewritten, or ""
        self.taken: list[ReaderSite] = []
        self.misses: dict[tuple[str, fx.Node], Miss] = {}
        self._schedule, self._veto = schedule, veto
        self._read: set[Term] = set()  # by the sites that are taken
        self._gone: set[Term] = set()  # what they replace, or alone need
        self._declined: set[Term] = set()
        self._refused: list[tuple[ReaderSite, fx.Node, str]] = []

    def search(self, pattern: ReaderPattern, terms: Terms) -> None:
        for term in reversed(terms.all):
            if term.live and term not in self._gone and term.dtype.is_floating_point and is_replaceable(term):
                self._match_at(pattern, term)

    def explain(self) -> None:
        """Adds a miss for each refused reading whose work no other site has taken."""
        for site, node, reason in self._refused:
            if any(term.op not in VIEWS for term in site.claims - self._gone - self._declined):
                self._miss(site.pattern, node, reason)

    def _match_at(self, pattern: ReaderPattern, term: Term) -> None:
        axes, meta = [Axis(sizes.simplified(size)) for size in term.sizes], term.holders[0].meta
        if any(sizes.example(axis.size) == 0 for axis in axes):
            return
        index = [Index.over([axis]) for axis in axes]
        element, ordered = Element(term, index), tuple(axes[i] for i in memory_order(term))
        for reading in pattern.read(Root(element, ordered, meta.dtype, meta.device, meta.requires_grad)):
            if isinstance(reading, str):
                if element.term is term or not sources(element.term):  # or it is asked about without the view, too
                    self._miss(pattern, element.term.node, reading)
                continue
            site = ReaderSite(pattern, reading, _checked(reading, View.of(term, index, reading.groups)), self._schedule)
            if not self._gone.isdisjoint(site.inner):
                continue
            if problem := site.problem(self._schedule, self._outside_use):
                self._refused.append((site, element.term.node, problem))
            elif (reason := self._veto(site)) and reason == site.slower():
                if element.term not in self._declined:
                    self.sites[site] = reason
                    self._declined |= site.claims
            else:
                return self._take(site, reason)

    def _take(self, site: ReaderSite, reason: str) -> None:
        self.sites[site] = reason
        self.taken.append(site)
        if not reason:
            self._schedule.insert(site, site.after, site.before)
        self._read |= site.reads
        self._gone |= site.claims
        for term in sorted(site.inner, key=lambda term: -term.serial):
            if not self._outside_use(term, set()):
                self._gone.add(term)

    def _outside_use(self, term: Term, inside: set[Term]) -> str | None:
        users = (user.node for user in term.users if user.live and user not in inside and user not in self._gone)
        return next(map(describe, (*term.readers, *users)), "another match" if term in self._read else None)

    def _miss(self, pattern: ReaderPattern, node: fx.Node, reason: str) -> None:
        self.misses.setdefault((pattern.family, node), Miss(pattern.family, source_of(node), reason))


def _checked(reading: Reading, root: View | None) -> View:
    if root is None or not all(view.is_whole for view in (root, *reading.others)):
        raise ValueError(f"a reading has to give whole tensors, and {reading.summary!r} does not")
    if not all(view.stored for view in (*reading.inputs, *reading.others)):
        raise ValueError(f"a reading can only name stored tensors, and {reading.summary!r} names another")
    return root
