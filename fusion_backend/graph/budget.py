"""Keeps a backward pass under an activation memory budget from computing other values than the forward pass did.

To meet a budget below 1, AOTAutograd may repeat any call. Unlike in a checkpoint, a draw then gives other numbers,
and an input that the graph has overwritten gives its new values.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..expression.functions import all_arguments

_LEAST_BUDGET = 1e-6  # at 0, pins are ignored


@contextlib.contextmanager
def repeating_safely(graph: fx.Graph, inductor: bool) -> Iterator[None]:
    """For compiling the graph. Without Inductor there is no pass to pin draws in, so the budget is set aside."""
    if private.memory_budget(graph) == 1:
        yield
        return
    with private.budget_of_at_least(_LEAST_BUDGET if inductor else 1.0), private.on_joint_graph(_limit_repeats):
        yield


def _limit_repeats(graph: fx.Graph) -> None:
    inputs = graph.find_nodes(op="placeholder")
    written = [node.args[0] for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)]
    backward = _reached(graph, [node for node in inputs if private.is_tangent(node)])
    if shared := backward & _reached(graph, [node for node in inputs if node in written]):
        private.lift_budget(shared.pop())
    for node in filter(_draws, graph.nodes):
        if isinstance(node.meta.get("val"), Tensor):
            private.pin(node)
        else:  # such as attention with dropout. The partitioner fails on a pinned call with several results.
            private.lift_budget(node)


def _reached(graph: fx.Graph, starts: Iterable[fx.Node]) -> set[fx.Node]:
    """With all calls that are computed from them."""
    found = set(starts)
    for node in graph.nodes:
        if node.op == "call_function" and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _draws(node: fx.Node) -> bool:
    op: Any = node.target
    if not (isinstance(op, private.OpOverload) and torch.Tag.nondeterministic_seeded in op.tags):
        return False
    names = (declared.name for declared in private.schema(op).arguments)
    return bool(dict(zip(names, all_arguments(op, node.args, node.kwargs), strict=True)).get("dropout_p", 1))
