"""Moves a block without gradients in front of the layers that it interrupts, if it needs none of them.

A switch of grad mode is a barrier. So a spectral norm's power iteration would come between each two layers, and a
target network between a critic and its loss.
"""

from collections.abc import Sequence
from itertools import pairwise

from torch import fx

from ..torch_private import switches_grad_mode
from .effects import has_effect, is_barrier, is_random, written_arguments
from .trace import Trace, aten_name

_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum")


def hoist_blocks(trace: Trace) -> None:
    barriers = [node for node in trace.graph.nodes if is_barrier(trace, node)]
    for opening, closing in pairwise(barriers):
        if switches_grad_mode(opening) and switches_grad_mode(closing) and _is_block(trace, opening, closing):
            block = [opening, *_since_barrier(trace, closing), closing]
            stretch = _since_barrier(trace, opening)
            held = _needed(trace, stretch, block[1:-1])
            if any(map(_is_product, stretch)) and not any(map(_is_product, held)):
                for node in reversed(stretch):
                    if node not in held:
                        closing.append(node)


def _is_block(trace: Trace, opening: fx.Node, closing: fx.Node) -> bool:
    """Whether gradients are off between the two, and on around them."""
    return [x in trace.without_grad for x in (opening.prev, opening, closing)] == [False, True, False]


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
