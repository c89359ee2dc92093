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
from .choose import AnySite
from .excerpt import Excerpt
from .sequences.match import SequenceSite


@dataclass(frozen=True)
class Findings:
    trace: Trace
    terms: Terms
    schedule: Schedule
    sites: dict[AnySite, str]  # in the graph's order, each with the reason why it is not rewritten, or ""
    misses: list[tuple[fx.Node, Miss]]
    recomputed: Mapping[AnySite, int] = field(default_factory=dict)  # how many of its calls the graph makes as well

    @property
    def applied(self) -> list[AnySite]:
        return [site for site, reason in self.sites.items() if not reason]

    @property
    def matches(self) -> list[Fusion]:
        def summary(site: AnySite) -> str:
            count = self.recomputed.get(site, 0)
            return site.summary + f"; {count} cheap call{'s' * (count > 1)} recomputed outside" * bool(count)

        return [Fusion(x.pattern.family, x.source, reason, not reason, summary(x)) for x, reason in self.sites.items()]

    def vetoed(self, reason: str) -> "Findings":
        """With no site left to rewrite."""
        return replace(self, sites={site: earlier or reason for site, earlier in self.sites.items()})

    def excerpt(self, site: AnySite) -> Excerpt:
        return Excerpt(site, self.trace, self.terms, self.schedule)

    def owners(self, sites: Sequence[AnySite]) -> dict[fx.Node, AnySite]:
        """The nodes that go if these sites are rewritten, each with the site that takes over its work."""
        trace, live = self.trace, live_nodes(self.trace)
        owners = {node: site for site in sites for node in site.replaced}
        given = {node for site in sites for node in site.given}
        for node in reversed(trace.graph.nodes):
            users = [user for user in node.users if user in live]
            removable = trace.storages(node) and (node in trace.pure or not has_effect(node))
            if removable and node not in given and users and all(user in owners for user in users):
                owners.setdefault(node, owners[users[0]])
        return owners

    def coverage(self) -> Coverage:
        trace, live, fused = self.trace, live_nodes(self.trace), self.owners(self.applied)
        for site in (site for site in self.applied if isinstance(site, SequenceSite)):
            # A replacement may make one of the calls itself, as when a convolution stays in cuDNN.
            kept = {node.target for node in self.excerpt(site).rewritten().graph.nodes}
            for node in (node for node in site.members if node.target in kept):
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
