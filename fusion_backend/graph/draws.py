"""Draws the noise for all turns of a loop in one call, so that a scan can read it in place.

The numbers are then no longer eager's, as under Inductor.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from . import sizes
from .editing import call_before, redirect, views_of
from .effects import is_barrier, written_arguments
from .functionalise import reinterprets
from .trace import Trace

aten = torch.ops.aten


def merge_draws(trace: Trace) -> None:
    draws, stretch = defaultdict[Hashable, list[fx.Node]](list), 0
    for node in trace.graph.nodes:
        stretch += is_barrier(trace, node)
        if (op := _factory(node)) and _is_narrow_and_only_read(trace, node):
            meta = trace.meta[node]
            draws[stretch, op, meta.dtype, meta.device, *map(sizes.symbolic, meta.shape)].append(node)
    for equal in (x for x in draws.values() if len(x) >= sizes.FEWEST_TURNS):
        first, meta, op = equal[0], trace.meta[equal[0]], _factory(equal[0])
        shape: Any = (first if first.target is op else first.all_input_nodes[0]).args[0]
        whole = call_before(trace, first, op, [len(equal), *shape], dtype=meta.dtype, device=meta.device)
        _move_to_the_front(trace, whole)
        for turn, node in enumerate(equal):
            redirect(trace, node.users, node, call_before(trace, node, aten.select.int, whole, 0, turn))
            filled = node.all_input_nodes if node.target is aten.normal_.default else []
            for each in (node, *filled):
                trace.graph.erase_node(each)


def _move_to_the_front(trace: Trace, node: fx.Node) -> None:
    """Or the first turn would differ from the others."""
    before = node.prev
    while before.op == "call_function" and before not in node.all_input_nodes and not is_barrier(trace, before):
        before = before.prev
    before.append(node)


def _factory(node: fx.Node) -> Any:
    """The op that draws the same from a shape, if any. `rsample` fills an empty tensor."""
    if node.target is aten.normal_.default and node.args[1:] in ((), (0, 1)) and not node.kwargs:
        (empty,) = node.all_input_nodes
        return aten.randn.default if empty.target is aten.empty.memory_format and len(empty.users) == 1 else None
    return node.target if node.target in (aten.randn.default, aten.rand.default) else None


def _is_narrow_and_only_read(trace: Trace, node: fx.Node) -> bool:
    """Inductor draws larger noise where it is used, and never holds it for all turns."""
    meta, views = trace.meta[node], views_of(trace, node)
    users = [user for x in views for user in x.users]
    is_seen = any(is_barrier(trace, x) or meta.storage in trace.storages(written_arguments(x)) for x in users)
    return (
        meta.is_narrow and meta.is_contiguous and not (is_seen or meta.requires_grad or any(map(reinterprets, views)))
    )
