"""Counts what a graph has to compute, and how much of that is fused."""

from collections.abc import Container, Mapping

from torch import fx

from ..graph.effects import has_effect
from ..graph.naming import op_name, source_of
from ..graph.trace import Trace, aten_name
from ..report import Coverage, Part

# The argument of which an op reads only the sizes, the dtype or the device.
_MODELS = {
    **dict.fromkeys(("expand_as", "view_as", "reshape_as", "type_as"), 1),
    **dict.fromkeys(("sym_size", "sym_numel", "sym_stride"), 0),
    **{f"{name}_like": 0 for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")},
    **{f"new_{name}": 0 for name in ("empty", "zeros", "ones", "full")},
}


def read_by(node: fx.Node) -> list[fx.Node]:
    """The inputs whose values it needs, and not just their shapes."""
    if (place := _MODELS.get(aten_name(node.target))) is None:
        return node.all_input_nodes
    return [x for i, x in enumerate(node.args) if i != place and isinstance(x, fx.Node)]


def readers_of(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if node in read_by(user)]


def needed_nodes(trace: Trace) -> set[fx.Node]:
    """Those whose values lead to an effect. The others are dead: whatever compiles the graph drops them."""
    needed: set[fx.Node] = set()
    for node in reversed(trace.graph.nodes):
        if (node not in trace.pure and has_effect(node)) or not needed.isdisjoint(readers_of(node)):
            needed.add(node)
    return needed


def count(traffic: Mapping[fx.Node, int], fused: Container[fx.Node], reasons: Mapping[fx.Node, str]) -> Coverage:
    gone = [moved for node, moved in traffic.items() if node in fused]
    left = (
        Part(op_name(node), source_of(node), 1, moved, reasons.get(node, ""))
        for node, moved in traffic.items()
        if moved and node not in fused
    )
    return Coverage(len(traffic), len(gone), sum(traffic.values()), sum(gone), Part.gathered(left))
