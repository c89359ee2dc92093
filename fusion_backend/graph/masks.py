"""Applies the masks of all masked layers, as in a MADE, in one call. Inductor would launch a kernel for each."""

import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import fx

from ..torch_private import PRODUCTS_OF_EACH, is_state
from .editing import note_call, redirect, views_of
from .effects import differentiated_nodes, is_barrier, written_arguments
from .trace import Trace, aten_name

_FEWEST = 4
_LAYERS = ("linear", "matmul", "mm", "addmm")


def merge_masks(trace: Trace) -> None:
    nodes, differentiated = list(trace.graph.nodes), differentiated_nodes(trace)
    written = trace.storages(list(map(written_arguments, nodes)))
    groups, stretch = defaultdict[Hashable, list[fx.Node]](list), 0
    for node in nodes:
        stretch += is_barrier(trace, node)
        if _is_masked_weight(trace, node) and written.isdisjoint(trace.storages([node, *node.all_input_nodes])):
            meta, tracked = trace.meta[node], map(trace.needs_gradient, node.all_input_nodes)
            groups[stretch, meta.dtype, meta.device, node in differentiated, *tracked].append(node)
    for products in (x for x in groups.values() if len({node.args for node in x}) >= _FEWEST):
        # Dynamo may declare an input only where it is first read.
        if all(nodes.index(x) < nodes.index(products[0]) for node in products for x in node.all_input_nodes):
            _merge(trace, products)


def _is_masked_weight(trace: Trace, node: fx.Node) -> bool:
    """Whether it multiplies two of the model's matrices that are alike, and only layers read the result."""
    if node.target is not torch.ops.aten.mul.Tensor or len(factors := node.all_input_nodes) != 2:
        return False
    if not all(x.op == "placeholder" and is_state(x) and trace.tensor(x) for x in factors):
        return False
    meta, views = trace.meta[node], views_of(trace, node)
    is_alike = all(trace.meta[x].laid_out_like(meta) and trace.meta[x].device == meta.device for x in factors)
    readers = [user for x in views for user in x.users if user not in views]
    return len(meta.shape) == 2 and is_alike and all(aten_name(x.target) in _LAYERS for x in readers)


def _merge(trace: Trace, products: Sequence[fx.Node]) -> None:
    """Equal ones, as in the turns of a loop, become one."""
    graph, first = trace.graph, products[0]
    distinct = {node.args: node for node in reversed(products)}
    factors = [x for node in distinct.values() for x in node.all_input_nodes]
    first.prepend(whole := graph.call_function(PRODUCTS_OF_EACH, (factors[::2], factors[1::2])))
    note_call(trace, whole, first, [trace.meta[node] for node in distinct.values()])
    trace.saved[whole] = [x for node in distinct.values() for x in trace.saved.get(node, ())]
    pieces = {}
    for i, (key, node) in enumerate(distinct.items()):
        first.prepend(piece := graph.call_function(operator.getitem, (whole, i)))
        note_call(trace, piece, node, trace.meta[node])
        trace.pure.add(piece)
        pieces[key] = piece
    for node in products:
        redirect(trace, node.users, node, pieces[node.args])
        graph.erase_node(node)
