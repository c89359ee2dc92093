"""Keeps a backward pass from reading or computing other values than the forward pass did, in any graph.

AOTAutograd's partitioner saves an input in place of what is computed from it, even if the graph then overwrites that
input. A `clone` is no protection, since it is removed or repeated. To meet an activation memory budget below 1, the
partitioner may also repeat any call. Unlike in a checkpoint, a draw then gives other numbers.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..expression.functions import all_arguments
from .program import aten_name

aten = torch.ops.aten

_LEAST_BUDGET = 1e-6  # at 0, pins are ignored


def partition_safely(
    partition: private.Partitioner, joint: fx.GraphModule, inputs: Sequence[Any], *, num_fwd_outputs: int, **rest: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Cuts the graph of both passes in two with `partition`."""
    if (budget := private.memory_budget(joint.graph)) < 1:
        _pin_draws(joint, budget)
    forward, backward = partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **rest)
    _save_copies(forward, backward, num_fwd_outputs)
    return forward, backward


def _save_copies(forward: fx.GraphModule, backward: fx.GraphModule, first_saved: int) -> None:
    """Of what lies in an input that the forward graph overwrites. Inductor keeps a clone that is an output."""
    output, written = forward.graph.output_node(), _written(forward.graph)
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    # A backward pass that writes to an input needs the input itself.
    kept = {x.name for x in _written(backward.graph)}
    readers = {x.name: x for x in backward.graph.find_nodes(op="placeholder")}
    start = next(x for x in forward.graph.nodes if x.op != "placeholder")
    for i, saved in list(enumerate(results))[first_saved:]:
        value = saved.meta.get("val")
        if not isinstance(value, Tensor) or _viewed(saved) not in written or saved.name in kept:
            continue
        with forward.graph.inserting_before(start if saved.op == "placeholder" else saved.next):
            results[i] = forward.graph.call_function(aten.clone.default, (saved,))
        results[i].meta["val"] = value.detach().clone()
        if reader := readers.get(saved.name):
            reader.meta = reader.meta | results[i].meta
        output.args = (tuple(results),)
        forward.recompile()


def _written(graph: fx.Graph) -> set[fx.Node]:
    return {node.all_input_nodes[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}


def _viewed(node: fx.Node) -> fx.Node:
    """The node that owns its memory. The fake values do not tell, once Inductor has removed a copy."""
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    is_view = getattr(call.target, "is_view", False) or aten_name(call.target) == private.UNTRACKED_VIEW
    return _viewed(call.all_input_nodes[0]) if is_view else node


def _pin_draws(joint: fx.GraphModule, budget: float) -> None:
    draws = list(filter(_draws, joint.graph.nodes))
    if all(isinstance(node.meta.get("val"), Tensor) for node in draws):
        for node in draws:
            private.pin(node)
        private.set_memory_budget(joint, max(budget, _LEAST_BUDGET))
    else:  # such as attention with dropout. The partitioner fails on a pinned call with several results.
        private.set_memory_budget(joint, 1.0)


def _draws(node: fx.Node) -> bool:
    op: Any = node.target
    if not (isinstance(op, private.OpOverload) and torch.Tag.nondeterministic_seeded in op.tags):
        return False
    names = (declared.name for declared in private.schema(op).arguments)
    return bool(dict(zip(names, all_arguments(op, node.args, node.kwargs), strict=True)).get("dropout_p", 1))
