"""Moves pointwise calls in front of a `cat`, so that each piece's part can join the code that computes the piece."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .. import torch_private as private
from .effects import has_effect
from .expand import inherit_meta
from .trace import TensorMeta, Trace

aten = torch.ops.aten

_JOINS = (aten.cat.default, aten.concat.default, aten.concatenate.default, aten.hstack.default)


def distribute(trace: Trace) -> None:
    """`f(cat([a, b]))` becomes `cat([f(a), f(b)])`, where `f` has no other operands than numbers."""
    joins: set[fx.Node] = set()  # whose pieces cannot have changed since
    for node in list(trace.graph.nodes):
        tensors = [x for x in node.all_input_nodes if x not in trace.literals]
        if has_effect(node) and node not in trace.pure:
            joins.clear()
        elif node.target in _JOINS:
            joins.add(node)
        elif len(tensors) == 1 and tensors[0] in joins and _commutes(trace, node, tensors[0]):
            joins.add(_swap(trace, node, tensors[0]))


def _pieces(join: fx.Node) -> Sequence[fx.Node]:
    return join.args[0]  # type: ignore[return-value]


def _commutes(trace: Trace, node: fx.Node, join: fx.Node) -> bool:
    if not isinstance(node.target, private.OpOverload) or torch.Tag.pointwise not in node.target.tags:
        return False
    result, whole = trace.tensor(node), trace.tensor(join)
    if result is None or whole is None or len(join.users) > 1 or not result.laid_out_like(whole):
        return False
    # With more dims, the pieces' strides would decide whether the result is channels-last.
    return len(whole.shape) < 4 and all(trace.meta[x].dtype == whole.dtype for x in _pieces(join))


def _swap(trace: Trace, node: fx.Node, join: fx.Node) -> fx.Node:
    """Turns `node` into the join."""

    def applied(piece: fx.Node) -> fx.Node:
        call: Any = fx.map_arg((node.args, node.kwargs), lambda x: piece if x is join else x)
        with trace.graph.inserting_before(node):
            new = trace.graph.call_function(node.target, *call)  # type: ignore[arg-type]
        inherit_meta(node, new)
        meta = trace.meta[piece]
        with private.faking(trace.mode), torch.set_grad_enabled(node not in trace.without_grad):
            trace.meta[new] = TensorMeta.of(meta.fake().requires_grad_(meta.requires_grad).neg())
        trace.autocast[new], trace.origins[new] = trace.autocast[node], trace.origins[node]
        if node in trace.without_grad:
            trace.without_grad.add(new)
        return new

    pieces = [applied(piece) for piece in _pieces(join)]
    node.target, node.args, node.kwargs = join.target, (pieces, *join.args[1:]), join.kwargs
    trace.graph.erase_node(join)
    return node
