"""Decides which matches to keep where they overlap, and which of those to rewrite."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import networkx as nx
from torch import fx

from ..report import Miss
from .effects import Schedule
from .match import Pattern, Site
from .matcher import Matcher
from .terms import Term, Terms


@dataclass
class Choice:
    sites: dict[Site, str] = field(default_factory=dict)  # with the reason why each is not rewritten, or ""
    misses: dict[tuple[str, fx.Node], Miss] = field(default_factory=dict)
    explained: set[fx.Node] = field(default_factory=set)


def choose(patterns: Sequence[Pattern], terms: Terms, schedule: Schedule, veto: Callable[[Site], str]) -> Choice:
    """Keeps the largest matches, then matches again on what is left. Those to rewrite enter the schedule."""
    choice, claimed = Choice(), frozenset[Term]()
    pending = list(patterns)
    while pending:
        vetoes: dict[Site, str] = {}
        for pattern in pending:
            matcher = Matcher(pattern, terms, schedule, claimed)
            vetoes |= {site: veto(site) for site in matcher.sites}
            choice.misses |= {(pattern.family, node): miss for node, miss in matcher.misses.items()}
            choice.explained |= matcher.explained

        # A match that will not be rewritten gives way to one that will.
        overlaps, beaten = _overlaps(list(vetoes)), []
        for site in sorted(vetoes, key=lambda site: (bool(vetoes[site]), -len(site.claims))):
            if any(other in choice.sites for other in overlaps[site]) or schedule.obstacle(site.after, site.before):
                beaten.append(site)
                continue
            choice.sites[site] = vetoes[site]
            claimed |= site.claims
            if not vetoes[site]:
                schedule.insert(site, site.after, site.before)
        pending = [pattern for pattern in pending if any(site.pattern is pattern for site in beaten)]
    return choice


def _overlaps(sites: Sequence[Site]) -> nx.Graph:
    claimants = defaultdict(list)
    for site in sites:
        for term in site.claims:
            claimants[term].append(site)
    graph = nx.Graph()
    graph.add_nodes_from(sites)
    graph.add_edges_from(pair for rivals in claimants.values() for pair in combinations(rivals, 2))
    return graph
