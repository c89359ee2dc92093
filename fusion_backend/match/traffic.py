"""The bytes that a call reads and writes in eager PyTorch, if it touches each of its tensors once."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..graph import sizes
from ..graph.effects import written_arguments
from ..graph.naming import op_name
from ..graph.trace import TensorMeta, aten_op, is_strided


def traffic_of(
    nodes: Iterable[fx.Node], values: Mapping[fx.Node, Any], origins: Mapping[fx.Node, fx.Node]
) -> dict[fx.Node, int]:
    """For the calls among the nodes that give tensors. A view moves nothing. `origins` are in Dynamo's graph.

    A call that hides others counts as they do: a body's, or for a derivative, those that it differentiates.
    """
    traffic: dict[fx.Node, int] = {}
    for node in nodes:
        is_piece = node.target is operator.getitem and not isinstance(values.get(node.args[0]), Tensor | TensorMeta)  # type: ignore[arg-type]
        if not node.op.startswith("call") or is_piece or not (results := _tensors([values.get(node)])):
            continue
        given = _tensors([values.get(x) for x in node.all_input_nodes])
        is_view = {x.storage for x in results} <= {x.storage for x in given} and not _writes(node)
        moved = 0 if is_view else sum(map(_bytes, (*results, *given)))
        if _takes_derivative(node):
            moved = max(moved, sum(traffic.get(x, 0) for x in _differentiated(node)))
        if moved or not private.is_functorchs_own(node):
            bodies = bodies_of(origins.get(node, node))
            traffic[node] = max([moved, *(sum(captured_traffic(x).values()) for x in bodies)])
    return traffic


def captured_traffic(graph: fx.Graph) -> dict[fx.Node, int]:
    """The same for one of Dynamo's graphs."""
    return traffic_of(graph.nodes, {node: node.meta.get("example_value") for node in graph.nodes}, {})


def _takes_derivative(node: fx.Node) -> bool:
    return node.target is torch.autograd.grad or private.is_functorchs_gradient(node)


def bodies_of(node: fx.Node) -> list[fx.Graph]:
    """The graphs that a higher-order op in Dynamo's graph may run in the forward pass."""
    held = (getattr(node.graph.owning_module, str(x.target), None) for x in node.all_input_nodes if x.op == "get_attr")
    bodies = [x.graph for x in held if isinstance(x, fx.GraphModule)]
    return bodies[:1] if private.applies_function(node) else bodies


def _differentiated(derivative: fx.Node) -> set[fx.Node]:
    """The nodes between its inputs and its outputs."""
    arguments = dict(zip(("outputs", "inputs"), derivative.args, strict=False)) | dict(derivative.kwargs)

    outputs, inputs = (
        [x for x in private.tree_leaves(arguments[name]) if isinstance(x, fx.Node)] for name in ("outputs", "inputs")
    )
    # `vjp` names its inputs by the calls that made them need a gradient, and the code goes on with their arguments.
    inputs += [x for node in inputs if private.sets_requires_grad(node) for x in node.all_input_nodes]
    return _reached(outputs, lambda x: x.all_input_nodes) & _reached(inputs, lambda x: x.users)


def _reached(pending: list[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    found = set()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours(node)
    return found


def _writes(node: fx.Node) -> bool:
    if aten_op(node.target):
        return bool(written_arguments(node))
    in_place = node.op == "call_method" and op_name(node).endswith("_") and node.target != "requires_grad_"
    return in_place or node.target in (operator.iadd, operator.isub, operator.imul, operator.itruediv)


def _tensors(values: Any) -> list[TensorMeta]:
    """Under `vmap`, they are the whole batch."""
    leaves = (private.unwrapped(x) if isinstance(x, Tensor) else x for x in private.tree_leaves(values))
    known = (TensorMeta.of(x) if is_strided(x) else x for x in leaves)
    return [x for x in known if isinstance(x, TensorMeta)]


def _bytes(tensor: TensorMeta) -> int:
    dims = zip(tensor.shape, tensor.strides, strict=True)
    return tensor.dtype.itemsize * math.prod(
        sizes.example(size) or 0 for size, step in dims if sizes.example(step) != 0
    )
