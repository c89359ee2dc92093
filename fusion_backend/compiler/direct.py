"""Runs a graph that is nothing but fused ops and their noise without AOTAutograd and Inductor.

They would have no code to generate, and their wrappers are about a third of a small call's host time.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_private as private
from .program import TensorFacts

_DRAWS = (torch.ops.aten.randn.default, torch.ops.aten.empty.memory_format, torch.ops.aten.normal_.default)


def direct_call(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any] | None:
    """A function that calls the graph's kernel ops, or None if the graph needs more than that."""
    # AOTAutograd also tells later graphs which of this one's sizes are symbolic, which spares them a recompilation.
    static = all(isinstance(x, Tensor) for x in inputs)
    if not static or not _only_fused(module.graph):
        return None
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        return None
    with private.faking(private.fake_mode_like(inputs)):
        graph = private.trace(module.forward, [TensorFacts.of(x).stand_in() for x in inputs], pre_dispatch=False)
    return fx.GraphModule({}, graph).forward if _only_fused(graph) else None


def _only_fused(graph: fx.Graph) -> bool:
    return all(node.op in ("placeholder", "output") or node.target in _DRAWS or _is_fused(node) for node in graph.nodes)


def _is_fused(node: fx.Node) -> bool:
    """Whether the node is a fused op, or picks one of its results."""
    if node.target is operator.getitem:
        source = node.args[0]
        return isinstance(source, fx.Node) and isinstance(node.args[1], int) and _is_fused(source)
    return isinstance(node.target, private.OpOverload) and node.target.namespace == "fusion"
