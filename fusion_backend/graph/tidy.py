"""Brings a trace from below autograd back to the calls that patterns know, without the dead and the repeated ones."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_private as private
from .effects import has_effect, is_random, written_arguments
from .recompose import recomposed
from .trace import aten_op, storages_of

ORIGIN = "fusion_origin"  # in a call's meta, the node of Dynamo's that it was made for


def note_origin(graph: fx.Graph, origin: fx.Node) -> None:
    """For the calls that were added since the last time."""
    for node in reversed(graph.nodes):
        if ORIGIN in node.meta:
            break
        node.meta[ORIGIN] = origin


def tidied(traced: fx.Graph) -> fx.Graph:
    graph, copies, live = fx.Graph(), dict[fx.Node, Any](), _live_nodes(traced)
    tracer, known, output = fx.proxy.GraphAppendingTracer(graph), dict[Hashable, Any](), traced.output_node()
    written, returned = _memory(list(map(written_arguments, traced.nodes))), _memory(output.args)
    for node in (node for node in traced.nodes if node in live):
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        key = node.target, repr((args, kwargs))
        is_fixed = node.op == "call_function" and not _acts(node) and not written & _memory([node, node.args])
        # Merged calls share their memory, which the caller could tell.
        may_merge = is_fixed and not returned & (_memory(node) - _memory(node.args)) and output not in node.users
        if may_merge and key in known:
            copies[node] = known[key]
        elif may_merge and node.target is torch.ops.aten.alias.default:
            copies[node] = args[0]
        elif node.target is operator.getitem and isinstance(args[0], tuple):
            copies[node] = args[0][args[1]]
        elif node.op == "get_attr":
            copies[node] = _literal(graph, getattr(traced.owning_module, node.target))
        elif (results := recomposed(node, *private.tree_map_only(fx.Node, tracer.proxy, (args, kwargs)))) is not None:
            copies[node] = private.tree_map_only(fx.Proxy, operator.attrgetter("node"), results)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if may_merge:
            known[key] = copies[node]
        if ORIGIN in node.meta:
            note_origin(graph, node.meta[ORIGIN])
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or _acts(node))
    return graph


def _acts(node: fx.Node) -> bool:
    return aten_op(node.target) is not None and has_effect(node)


def _memory(arguments: Any) -> set[Hashable]:
    return storages_of([x.meta.get("val") for x in private.tree_leaves(arguments) if isinstance(x, fx.Node)])


def _live_nodes(graph: fx.Graph) -> set[fx.Node]:
    """A write is dead too, if nothing reads its memory afterwards."""
    live, read = set[fx.Node](), _memory(list(graph.find_nodes(op="placeholder")))
    for node in reversed(graph.nodes):
        written = _memory(written_arguments(node))
        acts = bool(written & read) if written and not is_random(node) else _acts(node)
        if node.op in ("placeholder", "output") or acts or not live.isdisjoint(node.users):
            live.add(node)
            read |= _memory(node.all_input_nodes)
    return live


def _literal(graph: fx.Graph, constant: Tensor) -> fx.Node:
    with private.unset_fake_temporarily():
        data = constant.tolist()
    return graph.call_function(torch.tensor, (data,), {"dtype": constant.dtype, "device": constant.device})
