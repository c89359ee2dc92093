"""Which of a trace's tensors Inductor would have in memory, and not fold into the kernels around them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ..graph.aliasing import base_of
from ..graph.effects import is_barrier
from ..graph.trace import CONVOLUTIONS, Trace, aten_name

# Inductor hands these to a library, which reads its operands from memory.
_PRODUCTS = ("addmm", "baddbmm", "bmm", "einsum", "linear", "matmul", "mm", "scaled_dot_product_attention")


def is_read_from_memory(trace: Trace, node: fx.Node) -> bool:
    return any(_works_on_memory(trace, user) for user in _users(trace, node))


def is_stored(trace: Trace, node: fx.Node) -> bool:
    base = base_of(trace, node)
    return base.op != "call_function" or _works_on_memory(trace, base) or is_read_from_memory(trace, base)


def dtypes_read(trace: Trace, node: fx.Node) -> tuple[torch.dtype, ...]:
    """Those that the node's users cast it to, under autocast too, or else its own."""
    own = trace.meta[node]

    def dtype(user: fx.Node) -> Any:
        if aten_name(user.target) in ("to", "_to_copy") and trace.meta[user].dtype.is_floating_point:
            return trace.meta[user].dtype
        casts = aten_name(user.target) in (*CONVOLUTIONS, *_PRODUCTS) and own.dtype.is_floating_point
        return (casts and trace.autocast[user].get(own.device.type)) or own.dtype

    return tuple(dict.fromkeys(map(dtype, _users(trace, node)))) or (own.dtype,)


def is_only_convolved(trace: Trace, node: fx.Node) -> bool:
    """Whether it is images in two or three dimensions, which its users take in either layout."""
    return len(trace.meta[node].shape) > 3 and all(aten_name(user.target) in CONVOLUTIONS for user in node.users)


def is_view_of(trace: Trace, node: fx.Node, base: fx.Node) -> bool:
    return not is_barrier(trace, node) and not trace.storages(node).isdisjoint(trace.storages(base))


def _works_on_memory(trace: Trace, node: fx.Node) -> bool:
    return is_barrier(trace, node) or aten_name(node.target) in (*CONVOLUTIONS, *_PRODUCTS)


def _users(trace: Trace, node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _users(trace, user) if is_view_of(trace, user, node) else [user]
