"""Says why each call that a search has left is not fused. Only reports ask."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import fx

from ..graph.effects import is_barrier, is_random, written_arguments
from ..graph.naming import call_of, describe, source_of
from ..graph.trace import aten_name, aten_op
from ..index.vocabulary import has_rule
from ..torch_private import PRODUCTS_OF_EACH
from .coverage import read_by, readers_of
from .findings import Findings
from .protocol import Match
from .sequences.pattern import SequencePattern
from .unsearched import Unsearched

A_VIEW = "it is a view, which costs nothing"

_BY_INDEX = dict.fromkeys(
    ("embedding", "index", "index_select"),
    "a read by index is fused only into the one network that uses it, as whole rows of a table or a few columns",
) | dict.fromkeys(
    ("index_add", "index_reduce", "scatter_add", "scatter_reduce"),
    "a reduction by index is fused only at a network's end, along the first dim and with one int64 for each row",
)


def reasons_left(
    found: Findings, unsearched: Mapping[fx.Node, Unsearched], patterns: Iterable[object], ruled_out: Sequence[str]
) -> dict[fx.Node, str]:
    """For each of the trace's calls that count and are not fused.

    `unsearched` is by the nodes of Dynamo's graph. `patterns` are all that are installed, and `ruled_out` says why
    any of them were not looked for.
    """
    return _Reasons(found, unsearched, patterns).all("".join(f"; {reason}" for reason in ruled_out))


class _Reasons:
    def __init__(self, found: Findings, unsearched: Mapping[fx.Node, Unsearched], patterns: Iterable[object]) -> None:
        self._found, self._trace, self._unsearched = found, found.trace, unsearched
        self._sequences = [x for x in patterns if isinstance(x, SequencePattern)]
        self._applied = found.owners(found.applied)
        self._declined = found.owners([match for match, reason in found.matches.items() if reason])
        self._matched = self._declined | self._applied
        self._recomputed = {node: match for match in found.applied for node in match.nodes}
        self._endings = {node: reason for match in found.applied for node, reason in match.endings.items() if reason}
        self._inputs = self._trace.storages(list(self._trace.graph.find_nodes(op="placeholder")))
        self._misses = defaultdict(list)
        for node, miss in found.misses:
            self._misses[node].append(f"a near miss of {miss.family}: {miss.reason}")

    def all(self, aside: str) -> dict[fx.Node, str]:
        """A call that has nothing against it names its neighbour: a match, or the call that has."""
        left = [node for node in self._found.traffic if node not in self._found.fused]
        own = {node: reason for node in left if (reason := self._from_search(node) or self._from_op(node))}
        nodes = [node for node in self._trace.graph.nodes if node in self._found.needed]
        before, after = self._nearest(nodes, own, forward=True), self._nearest(nodes[::-1], own, forward=False)
        return {
            node: own.get(node) or self._from_place(node, before.get(node), after.get(node)) + aside for node in left
        }

    def _from_search(self, node: fx.Node) -> str:
        reasons = [self._endings[node]] if node in self._endings else []
        if match := self._applied.get(node):
            reasons.append(f"{_named(match)} leaves this call to PyTorch's own kernel")
        elif match := self._declined.get(node):
            reasons.append(f"its {match.family} match is not fused: {self._found.matches[match]}")
        elif part := self._unsearched.get(self._trace.origins.get(node, node)):
            reasons.append(str(part))
        return "; ".join(reasons or self._misses[node])

    def _from_op(self, node: fx.Node) -> str:
        """What no match could take, wherever it stood."""
        trace, op, name = self._trace, aten_op(node.target), aten_name(node.target)
        value = self._found.terms.computed.get(node)
        if value and value.term.op == "unknown" and value.term.node is node:
            return "there is no CUDA code for this function; write it with others, if you can"
        if op is None and is_barrier(trace, node):
            return "it is no plain ATen call and may do anything, so no match takes it or reaches across it"
        if not self._found.traffic[node]:
            return ""
        for pattern in (x for x in self._sequences if name in (*x.first, *x.following) and not value):
            if name not in pattern.following:
                return f"{pattern.family} takes it only before one of {', '.join(pattern.following)}"
            return f"{pattern.family} has this op, but not between these neighbours"
        results = (x for x in node.users if call_of(x) is node)
        if value or node in trace.literals or any(x in self._found.terms.computed for x in results):
            return ""
        if written := written_arguments(node):
            if trace.storages(written) & self._inputs:
                return "it updates an input, a parameter or a buffer in place"
            if node in trace.twins:
                cure = f"use `{name.removesuffix('_')}`, if nothing relies on the write"
                return f"it writes in place to a tensor that is visible elsewhere; {cure}"
        if node.target is PRODUCTS_OF_EACH:
            return "it masks the weights of several layers in one launch, before they run"
        if is_random(node):
            return "it draws PyTorch's random numbers"
        if name in _BY_INDEX:
            return _BY_INDEX[name]
        if op is None or not (has_rule(name) or torch.Tag.pointwise in op.tags):
            return "no family has this op"
        tensors = filter(None, map(trace.tensor, (node, *node.all_input_nodes)))
        if dtype := next((x.dtype for x in tensors if not x.dtype.is_floating_point and x.dtype != torch.bool), None):
            return f"no family has this op with {str(dtype).removeprefix('torch.')} tensors"
        return "no family has this op with these arguments"

    def _nearest(self, nodes: Sequence[fx.Node], own: Mapping[fx.Node, str], forward: bool) -> dict[fx.Node, fx.Node]:
        """For each node, the nearest one on one side of it that is a checkpoint, is in a match or has a reason."""
        nearest: dict[fx.Node, fx.Node] = {}
        position, pick = self._found.schedule.position.__getitem__, max if forward else min
        for node in nodes:
            others = read_by(node) if forward else readers_of(node)
            causes = (
                x if x in own or x in self._matched or x in self._trace.checkpoints else nearest.get(x) for x in others
            )
            if cause := pick(filter(None, causes), key=position, default=None):
                nearest[node] = cause
        return nearest

    def _from_place(self, node: fx.Node, before: fx.Node | None, after: fx.Node | None) -> str:
        if not self._found.traffic[node]:
            return A_VIEW
        if match := self._recomputed.get(node):
            return f"{_named(match)} computes it too, but code outside the match needs it as well"
        if (near := before or after) and near in self._trace.checkpoints:
            return f"it is outside the checkpoint at {source_of(near)}, and no match reaches out of one"
        if before and before in self._matched:
            return f"{_named(self._matched[before])} ends before it, and no other starts here"
        if before:
            return f"it follows {describe(before)}, which is not fused"
        if after and after in self._matched:
            return f"it prepares an input of {_named(self._matched[after])}, which starts after it"
        if after:
            return f"it leads to {describe(after)}, which is not fused"
        return "no match starts here, and it neither follows one nor leads to one"


def _named(match: Match) -> str:
    return f"the {match.family} match at {match.source}"
