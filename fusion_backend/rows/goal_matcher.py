"""Searches a graph for the networks of a pattern that has a goal. A vetoed one leaves its terms to others."""

from collections.abc import Callable, Iterator, Set
from dataclasses import replace

from ..graph import sizes
from ..graph.effects import Schedule
from ..graph.trace import Trace
from ..index.axes import Axes, Axis, extent
from ..index.terms import Indexed, Term, Terms
from ..match.formulas.unify import MAX_EXPRESSION
from .draft import Draft
from .endings import add_endings
from .finder import NetworkMatcher
from .goals import Goals
from .match import NetworkSite
from .pattern import NetworkPattern
from .products import Fit, in_memory_order

_LONG_SIDE = 64  # of the rows or the columns, beyond which a kernel gains nothing


class GoalMatcher(NetworkMatcher):
    def __init__(
        self, pattern: NetworkPattern, trace: Trace, terms: Terms, schedule: Schedule, free: Set[Term]
    ) -> None:
        super().__init__(pattern, trace, terms, schedule, free)
        assert pattern.goal is not None
        self._goals = Goals(terms, self._free, pattern.goal, lambda term: bool(self._fits_at(term)))

    def sites(self, veto: Callable[[NetworkSite], str]) -> Iterator[tuple[NetworkSite, str]]:
        """After a veto, it tries again from each later layer. Of the vetoed sites with one goal, it gives the first."""
        goals, vetoed, tried = self._goals, set[Term](), set[Term]()
        for term in self._terms.all:
            if term not in self._free:
                continue
            if term in goals.layers:
                site = self._match_at(term)
            elif term in goals.seeds and term not in tried and (site := self._match_plain(term)):
                tried |= site.claims
            else:
                continue
            if site is None or not (reached := goals.all & site.claims):
                continue
            if not (reason := veto(site)):
                self._free -= site.claims
                goals.wanted -= site.claims
                self.taken.append(site)
            if not reason or not reached <= vetoed:
                vetoed |= reached
                yield site, reason

    def _empty(self, fit: Fit) -> Draft:
        return replace(super()._empty(fit), wanted=self._goals.wanted)

    def _siblings(self, product: Term) -> list[Term]:
        return [term for term in super()._siblings(product) if term in self._goals.layers]

    def _match_plain(self, seed: Term) -> NetworkSite | None:
        """The largest network that starts with pointwise code, in any choice of the axes that are its rows."""
        found, reason = [], None
        for x, rows, columns in _splits(seed):
            device, slot = self._trace.meta[seed.node].device, self._schedule.slot(seed.node)
            draft = Draft(
                self._pattern.formula, self._schedule, seed.node, device, extent(rows), slot, self._goals.wanted
            )
            if draft.add_plain_layer(x, rows, columns):
                site = self._completed(draft, self._add_expression(draft, MAX_EXPRESSION))
                if site.products and not (reason := self._pattern.check(site.network)):
                    found.append(site)
        if reason and not found:
            self._miss(seed.node, reason)
        return max(found, key=_merit, default=None)

    def _completed(self, draft: Draft, products: list[Term]) -> NetworkSite:
        siblings = self._siblings(draft.layers[0].term) if draft.layers[0].stream else []
        draft, _ = self._grown(draft, [*products, *siblings])
        for term in sorted(self._goals.seeds & self._free, key=lambda term: term.serial):
            if term not in draft.members and term not in draft.skipped and term.region == draft.layers[0].term.region:
                draft = self._with_plain_layer(draft, term)
        add_endings(draft, self._goals.sums, self._free)
        return NetworkSite(self._pattern, draft, self._trace)

    def _with_plain_layer(self, draft: Draft, seed: Term) -> Draft:
        """Adds a loss over the same rows that has no layer in front of it, so that one ending has them all."""
        for x, rows, columns in _splits(seed):
            larger = draft.copy()
            if sizes.equal(extent(rows), draft.rows) and larger.add_plain_layer(x, rows, columns):
                self._add_expression(larger, MAX_EXPRESSION)
                added = larger.members.keys() - draft.members.keys()
                ends = any(user in self._goals.all and user.op == "sum" for term in added for user in term.users)
                if ends and not self._pattern.check(NetworkSite(self._pattern, larger, self._trace).network):
                    return larger
        return draft

    def _next_to(self, draft: Draft, term: Term) -> list[Term]:
        return [*term.users, *(user for read in draft.shared for user in read.users if user in self._goals.wanted)]

    def _is_factor(self, term: Term) -> bool:
        return super()._is_factor(term) and self._goals.sums.isdisjoint(term.users)


def _splits(term: Term) -> Iterator[tuple[Indexed, Axes, Axes]]:
    """The ways to call the outer axes the rows and the inner ones the columns, which need static sizes."""
    x = Indexed(term, tuple(Axis(sizes.simplified(size)) for size in term.sizes))
    axes = in_memory_order(x)
    for split in range(len(axes) + 1 if axes and term.dtype.is_floating_point else 0):
        if not sizes.symbols(axis.size for axis in axes[split:]):
            yield x, axes[:split], axes[split:]


def _merit(site: NetworkSite) -> tuple[int, int]:
    sides = site.network.rows, site.products[0].width
    rows, columns = (min(sizes.size_hint(side), _LONG_SIDE) for side in sides)
    return len(site.claims), rows * columns
