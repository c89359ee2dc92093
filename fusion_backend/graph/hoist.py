"""Takes blocks without gradients out from between the layers that they interrupt.

A switch of grad mode is a barrier. So a spectral norm's power iteration would come between each two layers, a
target network between a critic and its loss, and PPO's statistics between its policy and its loss.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import fx

from ..torch_private import switches_grad_mode, tree_map_only
from .editing import call_before
from .effects import has_effect, is_barrier, is_random, written_arguments
from .trace import TensorMeta, Trace, aten_name

_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum")


def drop_idle_switches(trace: Trace) -> None:
    """At inference, those of a `no_grad` block, and of the `enable_grad` around a distribution's lazy properties."""
    for node in filter(switches_grad_mode, trace.graph.nodes):
        if node.prev.op != "root" and (node in trace.without_grad) == (node.prev in trace.without_grad):
            trace.graph.erase_node(node)
    for opening, *inside, closing in _blocks(trace, with_grad=True):
        touched = (x for node in inside for x in (node, *node.all_input_nodes))
        # Autograd would refuse a later write to a view from a block without gradients.
        views = (x for x in inside if trace.storages(x) & trace.storages(x.all_input_nodes))
        if not any(map(trace.needs_gradient, touched)) and all(x.users.keys() <= {*inside} for x in views):
            trace.without_grad.update(inside)
            trace.graph.erase_node(opening)
            trace.graph.erase_node(closing)


def hoist_blocks(trace: Trace) -> None:
    """Moves each in front of the layers, if it needs none of them."""
    for opening, *inside, closing in _blocks(trace):
        stretch = _since_barrier(trace, opening)
        held = _needed(trace, stretch, inside)
        if any(map(_is_product, stretch)) and not any(map(_is_product, held)):
            for node in reversed(stretch):
                if node not in held:
                    closing.append(node)


def dissolve_blocks(trace: Trace) -> None:
    """Has each that still follows a layer, and has none itself, run in grad mode on detached tensors."""
    # A tensor may have come to need a gradient by a write to a view of it.
    written = trace.storages(list(map(written_arguments, trace.graph.nodes)))
    for opening, *inside, closing in _blocks(trace):
        calls = [node for node in inside if node.op == "call_function"]
        if not any(map(_is_product, _since_barrier(trace, opening))) or not _only_computes(trace, calls):
            continue
        trace.without_grad.difference_update(inside)
        detached: dict[fx.Node, fx.Node] = {}
        for node in calls:
            trace.meta[node] = tree_map_only(TensorMeta, lambda x: replace(x, requires_grad=False), trace.meta[node])
            given = (x for x in node.all_input_nodes if trace.tensor(x))
            for x in [x for x in given if trace.needs_gradient(x) or trace.meta[x].storage in written]:
                if x not in detached:
                    detached[x] = call_before(trace, node, torch.ops.aten.detach.default, x)
                node.replace_input_with(x, detached[x])
        trace.graph.erase_node(opening)
        trace.graph.erase_node(closing)


def _only_computes(trace: Trace, calls: Sequence[fx.Node]) -> bool:
    inside = set(calls)
    for node in calls:
        if _is_product(node) or written_arguments(node) or "example_value" in node.meta:
            return False
        # A view of a tracked tensor says that it needs a gradient, and a detached one would not.
        if trace.needs_gradient(node) and not inside.issuperset(node.users):
            return False
        for x in (x for x in node.all_input_nodes if x not in inside and trace.needs_gradient(x)):
            if not trace.tensor(x) or (x.op != "call_function" and trace.autocast[node]):  # which caches its cast
                return False
    return True


def _blocks(trace: Trace, with_grad: bool = False) -> Iterator[list[fx.Node]]:
    """Those in which grad mode is so, and the other way around them. Each comes with its two switches."""
    barriers = [node for node in trace.graph.nodes if is_barrier(trace, node)]
    for opening, closing in pairwise(barriers):
        modes = [x not in trace.without_grad for x in (opening.prev, opening, closing)]
        if all(map(switches_grad_mode, (opening, closing))) and modes == [not with_grad, with_grad, not with_grad]:
            yield [opening, *_since_barrier(trace, closing), closing]


def _is_product(node: fx.Node) -> bool:
    return aten_name(node.target) in _PRODUCTS


def _since_barrier(trace: Trace, end: fx.Node) -> list[fx.Node]:
    found, node = [], end.prev
    while node.op != "root" and not is_barrier(trace, node):
        found.append(node)
        node = node.prev
    return found[::-1]


def _needed(trace: Trace, stretch: Sequence[fx.Node], block: Sequence[fx.Node]) -> set[fx.Node]:
    """The nodes of the stretch that have to stay before the block: for their values, their writes or their draws."""

    def is_sequenced(node: fx.Node) -> bool:
        return node not in trace.pure and (is_random(node) or (has_effect(node) and not written_arguments(node)))

    held, inside = set[fx.Node](), set(block)
    read, written, has_sequenced = set[object](), set[object](), False
    for node in reversed([*stretch, *block]):
        reads, writes = trace.storages(node.all_input_nodes), trace.storages(written_arguments(node))
        if node in inside and trace.autocast[node]:  # whose cache could hand a weight's cast on without its gradient
            writes |= trace.storages([x for x in node.all_input_nodes if (y := trace.tensor(x)) and y.requires_grad])
        is_call = node.op not in ("placeholder", "get_attr")
        conflicts = reads & written or writes & read or (has_sequenced and is_sequenced(node))
        if node in inside or not is_call or conflicts or not held.isdisjoint(node.users):
            held.add(node)
            read, written = read | reads, written | writes
            has_sequenced |= is_call and is_sequenced(node)
    return held - inside
