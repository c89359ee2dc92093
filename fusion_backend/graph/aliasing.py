"""Which tensors share memory in eager, and which may come to once a later compiler has simplified the graph."""

import math
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import fx

from ..torch_private import OpOverload
from . import sizes
from .effects import is_random
from .trace import Trace, aten_name, storages_of

_COPIES = ("clone", "to", "_to_copy", "type_as")
_PADDINGS = ("cat", "concat", "concatenate", "hstack", "vstack", "stack", "repeat", "tile", "pad", "constant_pad_nd")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}
_FILLS = ("zeros", "ones", "full")


def viewed(node: fx.Node, value: Callable[[fx.Node], Any]) -> fx.Node | None:
    """The argument whose memory the node gives, as a view or an in-place call does."""
    call = node
    while call.target is operator.getitem and isinstance(value(call.all_input_nodes[0]), tuple | list):
        call = call.all_input_nodes[0]
    own = storages_of(value(node))
    return next((x for x in call.all_input_nodes if not own.isdisjoint(storages_of(value(x)))), None)


def base_of(trace: Trace, node: fx.Node) -> fx.Node:
    """The node that made this one's memory. Inputs count as separate, even if they lie in one buffer."""
    while source := viewed(node, trace.meta.get):
        node = source
    return node


def copied(trace: Trace, node: fx.Node) -> fx.Node | None:
    """The argument that the node merely copies. Inductor hands that on instead."""
    name, result = aten_name(node.target), trace.tensor(node)
    tensors = [x for x in node.all_input_nodes if trace.tensor(x) and not _is_filled(trace, x)]
    if result is None or not tensors or (len(tensors) > 1 and name not in _COPIES):
        return None
    source = tensors[0]
    if name in _COPIES and trace.meta[source].dtype != result.dtype and aten_name(source.target) in _COPIES:
        source = source.all_input_nodes[0]  # a cast there and back
    meta = trace.meta[source]
    if name in _PADDINGS:
        same = meta.dtype == result.dtype and sizes.equal(math.prod(meta.shape), math.prod(result.shape))
        return source if same else None
    others = [x for x in node.args[:2] if x is not source]
    neutral = name in _NEUTRAL and others and all(isinstance(x, fx.Node) or x == _NEUTRAL[name] for x in others)
    return source if (name in _COPIES or neutral) and meta.laid_out_like(result) else None


def _is_filled(trace: Trace, node: fx.Node) -> bool:
    """Whether it is one number throughout, which may be 0 or 1."""
    name = aten_name(node.target).removeprefix("new_").removesuffix("_like")
    return name in _FILLS or node in trace.literals


def value_numbers(trace: Trace, views: Mapping[fx.Node, fx.Node]) -> dict[fx.Node, fx.Node]:
    """For each node, the first that makes the same call on the same values. AOTAutograd keeps only that one."""
    first: dict[fx.Node, fx.Node] = {}
    calls: dict[Hashable, fx.Node] = {}
    for node in trace.graph.nodes:
        meta, whole = trace.tensor(node), trace.tensor(views.get(node))
        is_same_view = meta and whole and meta.laid_out_like(whole)  # such as what a hook's call gives
        if source := views[node] if is_same_view else copied(trace, node):
            first[node] = first[source]
        elif (isinstance(node.target, OpOverload) or node.target is operator.getitem) and not is_random(node):
            arguments = repr(fx.map_arg((node.args, node.kwargs), first.__getitem__))
            first[node] = calls.setdefault((node.target, arguments), node)
        else:
            first[node] = node
    return first
