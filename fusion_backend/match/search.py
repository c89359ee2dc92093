"""What a finder knows of the graph, and of the matches that have been chosen so far."""

import functools
from collections.abc import Callable

from torch import fx

from ..graph.effects import Schedule, live_nodes
from ..graph.naming import source_of
from ..graph.trace import Trace
from ..index.lift import lift
from ..index.steps import respellings
from ..index.terms import Term, Terms
from ..report import Miss
from .protocol import Match


class Search:
    """`declines` gives the reason why a match is not wanted, or "". A finder then offers a smaller one too, if it can.

    `excludes` gives the reason why a family is not wanted at all. `thorough` asks to look harder for misses.
    """

    def __init__(
        self, trace: Trace, declines: Callable[[Match], str], excludes: Callable[[str], str], thorough: bool
    ) -> None:
        self.trace, self.schedule = trace, Schedule(trace)
        self.terms = lift(trace, self.schedule)
        self.declines, self.excludes, self.thorough = functools.cache(declines), excludes, thorough
        # Of all chosen matches, as in a `Match`.
        self.claimed: set[Term] = set()
        self.replaced, self.hidden, self.given = set[fx.Node](), set[fx.Node](), set[fx.Node]()
        self.saves_much = False  # whether one of them does
        self.misses: dict[tuple[str, fx.Node], Miss] = {}

    def miss(self, family: str, node: fx.Node, reason: str, overrules: bool = False) -> None:
        """A family has one reason at a node."""
        if overrules or (family, node) not in self.misses:
            self.misses[family, node] = Miss(family, source_of(node), reason)

    def free_terms(self) -> set[Term]:
        """Those that the graph still computes beside the chosen matches."""
        free: set[Term] = set()
        for term in reversed(self.terms.all):
            if term not in self.claimed and (term.readers or not free.isdisjoint(term.users)):
                free.add(term)
        return free

    @functools.cached_property
    def live(self) -> set[fx.Node]:
        return live_nodes(self.trace)

    @functools.cached_property
    def respellings(self) -> list[set[Term]]:
        return respellings(self.terms)

    @functools.cached_property
    def trusting_terms(self) -> Terms:
        """As they would be without barriers and writes. They may be wrong, and only serve to explain a miss."""
        return lift(self.trace, self.schedule, trusting=True)
