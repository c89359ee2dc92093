"""Decides which matches to keep where they overlap, and which of those to rewrite."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import networkx as nx
from torch import fx

from ..graph.effects import Schedule
from ..graph.trace import Trace
from ..index.terms import Term, Terms
from ..options import Options
from ..report import Miss
from ..rows.finder import NetworkMatcher
from ..rows.goal_matcher import GoalMatcher
from ..rows.match import NetworkSite
from ..rows.pattern import NetworkPattern
from .formulas.finder import Matcher
from .formulas.match import Pattern, Site
from .readers.finder import ReaderMatcher
from .readers.match import ReaderSite
from .readers.pattern import ReaderPattern
from .sequences.finder import SequenceMatcher
from .sequences.match import SequenceSite
from .sequences.pattern import SequencePattern

AnyPattern = Pattern | NetworkPattern | ReaderPattern | SequencePattern
# Each has the nodes that its replacement is `given`, all the `nodes` whose work it does, and those among them whose
# values or effects are `replaced` by it.
AnySite = Site | NetworkSite | ReaderSite | SequenceSite
Veto = Callable[[AnySite], str]


@dataclass
class Choice:
    sites: dict[AnySite, str] = field(default_factory=dict)  # with the reason why each is not rewritten, or ""
    misses: dict[tuple[str, fx.Node], Miss] = field(default_factory=dict)
    explained: set[fx.Node] = field(default_factory=set)


def choose(
    patterns: Sequence[AnyPattern], trace: Trace, terms: Terms, schedule: Schedule, options: Options, veto: Veto
) -> Choice:
    """Readers come first, then formulas, then networks, whose layers are parts of those. Sequences come last.

    The sites to rewrite are scheduled.
    """
    readers = ReaderMatcher(schedule, veto)
    for pattern in patterns:
        if isinstance(pattern, ReaderPattern):
            readers.search(pattern, terms)
    readers.explain()
    formulas = [pattern for pattern in patterns if isinstance(pattern, Pattern)]
    read = frozenset(term for site in readers.taken if not readers.sites[site] for term in site.claims)
    for site in (site for site in readers.taken if not readers.sites[site]):
        _note_reads(site)
    choice = _choose_largest(formulas, terms, schedule, veto, read)
    choice.misses |= readers.misses

    def take(family: str, matcher: NetworkMatcher | SequenceMatcher) -> None:
        for site, reason in matcher.sites(veto):
            choice.sites[site] = reason
            if not reason:
                schedule.insert(site, site.after, site.before)
                if isinstance(site, NetworkSite):
                    _note_reads(site)
        choice.misses |= {(family, node): miss for node, miss in matcher.misses.items()}

    choice.sites |= readers.sites.items()
    earlier: list[Site | NetworkSite | ReaderSite] = [*readers.taken, *(x for x in choice.sites if isinstance(x, Site))]
    for pattern in sorted((x for x in patterns if isinstance(x, NetworkPattern)), key=lambda x: x.goal is None):
        wanted = not options.excludes(pattern.family)
        rivals = [site for site in earlier if not (wanted and options.excludes(site.pattern.family))]
        kind = GoalMatcher if pattern.goal else NetworkMatcher
        matcher = kind(pattern, trace, terms, schedule, _left_over(terms, rivals))
        take(pattern.family, matcher)
        earlier += matcher.taken
    for pattern in patterns:
        if isinstance(pattern, SequencePattern):
            taken = {term for site, reason in choice.sites.items() if not reason for term in site.claims}
            take(pattern.family, SequenceMatcher(pattern, trace, terms, schedule, taken))
    return choice


def _note_reads(site: Site | NetworkSite | ReaderSite) -> None:
    """A later match has to deliver what this one reads, even if it computes all else that uses it."""
    for term in site.reads:
        term.readers.append(site.node)


def _left_over(terms: Terms, sites: Sequence[Site | NetworkSite | ReaderSite]) -> set[Term]:
    """The terms that the graph still computes once the sites are replaced."""
    claimed, read = {term for site in sites for term in site.claims}, {term for site in sites for term in site.reads}
    left: set[Term] = set()
    for term in reversed(terms.all):
        if term not in claimed and (term.readers or term in read or not left.isdisjoint(term.users)):
            left.add(term)
    return left


def _choose_largest(
    patterns: Sequence[Pattern], terms: Terms, schedule: Schedule, veto: Veto, claimed: frozenset[Term]
) -> Choice:
    """Keeps the largest matches, then matches again on what is left."""
    choice, pending = Choice(), list(patterns)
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
                _note_reads(site)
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
