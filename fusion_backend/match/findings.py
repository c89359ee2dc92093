"""What the search of one graph found."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import fx

from ..graph import sizes
from ..graph.effects import Schedule, has_effect, live_nodes, written_arguments
from ..graph.naming import op_name, source_of
from ..graph.trace import TensorMeta, Trace
from ..index.terms import Terms
from ..report import Coverage, Fusion, Miss, Part
from ..torch_private import tree_leaves
from .excerpt import Excerpt
from .protocol import Match


@dataclass(frozen=True)
class Findings:
    trace: Trace
    terms: Terms
    schedule: Schedule
    matches: dict[Match, str]  # in the graph's order, each with the reason why it is not rewritten, or ""
    misses: list[tuple[fx.Node, Miss]]
    left: Mapping[fx.Node, str] = field(default_factory=dict)  # as in `Search`
    recomputed: Mapping[Match, int] = field(default_factory=dict)  # how many of its calls the graph makes as well
    times: Mapping[Match, tuple[float, float]] = field(default_factory=dict)  # the µs expected, fused and unfused

    @property
    def applied(self) -> list[Match]:
        return [match for match, reason in self.matches.items() if not reason]

    @property
    def fusions(self) -> list[Fusion]:
        def summary(match: Match) -> str:
            count = self.recomputed.get(match, 0)
            return match.summary + f"; {count} cheap call{'s' * (count > 1)} recomputed outside" * bool(count)

        return [
            Fusion(x.family, x.source, reason, not reason, summary(x), *self.times.get(x, ()))
            for x, reason in self.matches.items()
        ]

    def vetoed(self, reason: str) -> "Findings":
        """With no match left to rewrite."""
        return replace(self, matches={match: earlier or reason for match, earlier in self.matches.items()})

    def excerpt(self, match: Match) -> Excerpt:
        return Excerpt(match, self.trace, self.terms, self.schedule)

    def owners(self, matches: Sequence[Match]) -> dict[fx.Node, Match]:
        """The nodes that go if these matches are rewritten, each with the match that takes over its work."""
        trace, live = self.trace, live_nodes(self.trace)
        owners = {node: match for match in matches for node in match.replaced}
        given = {node for match in matches for node in match.given}
        for node in reversed(trace.graph.nodes):
            users = [user for user in node.users if user in live]
            removable = trace.storages(node) and (node in trace.pure or not has_effect(node))
            if removable and node not in given and users and all(user in owners for user in users):
                owners.setdefault(node, owners[users[0]])
        return owners

    def coverage(self) -> Coverage:
        trace, live, fused = self.trace, live_nodes(self.trace), self.owners(self.applied)
        for match in (match for match in self.applied if match.may_keep_calls):
            kept = {node.target for node in self.excerpt(match).rewritten().graph.nodes}
            for node in (node for node in match.replaced if node.target in kept):
                del fused[node]
        calls = [node for node in trace.graph.nodes if node.op.startswith("call") and node in live]
        calls = [node for node in calls if node not in trace.checkpoints]  # whose bodies count for themselves
        traffic = {x: _traffic(trace, x) for x in calls if trace.storages(x) and x.target is not operator.getitem}
        gone = [moved for node, moved in traffic.items() if node in fused]
        left = [Part(op_name(x), source_of(x), 1, moved) for x, moved in traffic.items() if moved and x not in fused]
        return Coverage(len(traffic), len(gone), sum(traffic.values()), sum(gone), Part.gathered(left))


def _traffic(trace: Trace, node: fx.Node) -> int:
    """The bytes that the call moves in eager PyTorch, if it touches each of its tensors once."""
    if trace.storages(node) <= trace.storages(node.all_input_nodes) and not written_arguments(node):
        return 0  # a view
    values = tree_leaves([trace.meta[x] for x in (node, *node.all_input_nodes)])
    return sum(_bytes(x) for x in values if isinstance(x, TensorMeta))


def _bytes(tensor: TensorMeta) -> int:
    dims = zip(tensor.shape, tensor.strides, strict=True)
    return tensor.dtype.itemsize * math.prod(
        sizes.example(size) or 0 for size, step in dims if sizes.example(step) != 0
    )
