"""What the search of one graph found."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import fx

from ..graph.effects import Schedule, has_effect
from ..graph.naming import describe
from ..graph.trace import Trace
from ..index.terms import Terms
from ..report import Coverage, Fusion, Miss
from .coverage import count, needed_nodes, readers_of
from .excerpt import Excerpt
from .protocol import Match
from .traffic import traffic_of


@dataclass(frozen=True)
class Findings:
    trace: Trace
    terms: Terms
    schedule: Schedule
    matches: dict[Match, str]  # in the graph's order, each with the reason why it is not rewritten, or ""
    misses: list[tuple[fx.Node, Miss]]
    recomputed: Mapping[Match, int] = field(default_factory=dict)  # how many of its calls the graph makes as well
    times: Mapping[Match, tuple[float, float]] = field(default_factory=dict)  # the µs expected, fused and unfused

    @property
    def applied(self) -> list[Match]:
        return [match for match, reason in self.matches.items() if not reason]

    def fusions(self, left: Mapping[fx.Node, str] | None) -> list[Fusion]:
        """`left` has the reasons for the calls that are not fused, if anybody asks for those."""

        def ends(match: Match, left: Mapping[fx.Node, str]) -> tuple[str, ...]:
            reasons = ((node, own or left.get(node, "another match takes it")) for node, own in match.endings.items())
            return tuple(dict.fromkeys(f"{describe(node)}: {why}" for node, why in reasons if self.traffic.get(node)))

        def summary(match: Match) -> str:
            calls = self.recomputed.get(match, 0)
            return match.summary + f"; {calls} cheap call{'s' * (calls > 1)} recomputed outside" * bool(calls)

        def fusion(match: Match, reason: str) -> Fusion:
            fused, unfused = self.times.get(match, (None, None))
            found = Fusion(match.family, match.source, reason, not reason, summary(match), fused, unfused)
            return found if left is None else replace(found, ends=ends(match, left))

        return [fusion(*each) for each in self.matches.items()]

    def vetoed(self, reason: str) -> "Findings":
        """With no match left to rewrite."""
        return replace(self, matches={match: earlier or reason for match, earlier in self.matches.items()})

    def excerpt(self, match: Match) -> Excerpt:
        return Excerpt(match, self.trace, self.terms, self.schedule)

    def owners(self, matches: Sequence[Match]) -> dict[fx.Node, Match]:
        """The nodes that go if these matches are rewritten, each with the match that takes over its work."""
        trace = self.trace
        owners = {node: match for match in matches for node in match.replaced}
        given = {node for match in matches for node in match.given}
        for node in reversed(trace.graph.nodes):
            users = [user for user in readers_of(node) if user in self.needed]
            removable = trace.storages(node) and (node in trace.pure or not has_effect(node))
            if removable and node not in given and users and all(user in owners for user in users):
                owners.setdefault(node, owners[users[0]])
        return owners

    @functools.cached_property
    def needed(self) -> set[fx.Node]:
        return needed_nodes(self.trace)

    @functools.cached_property
    def fused(self) -> dict[fx.Node, Match]:
        """The owned nodes that no rewrite makes itself."""
        fused = self.owners(self.applied)
        for match in (match for match in self.applied if match.may_keep_calls):
            kept = {node.target for node in self.excerpt(match).rewritten().graph.nodes}
            for node in (node for node in match.replaced if node.target in kept):
                fused.pop(node, None)  # matches that are only being weighed may overlap
        return fused

    @functools.cached_property
    def traffic(self) -> dict[fx.Node, int]:
        """Of the calls that count. The body of a checkpoint counts for itself."""
        trace = self.trace
        calls = (x for x in trace.graph.nodes if x in self.needed and x not in trace.checkpoints)
        return traffic_of(calls, trace.meta, trace.origins)

    def coverage(self, reasons: Mapping[fx.Node, str] | None = None) -> Coverage:
        return count(self.traffic, self.fused, reasons or {})
