"""Which inputs of Dynamo's graph the gradient of each output may reach. In doubt, it does.

Dynamo ran the calls on its examples under autograd, whose own graph knows of views, writes, `detach` and `no_grad`.
"""

from collections.abc import Iterable

from torch import Tensor, fx
from torch.autograd.graph import Node

from .. import torch_private as private
from .trace import examples, is_strided

Edge = tuple[Node | None, int]


def tracked_inputs(graph: fx.Graph) -> list[fx.Node]:
    return [x for x in graph.nodes if x.op in ("placeholder", "get_attr") and _is_tracked(x)]


def reached_by_outputs(graph: fx.Graph) -> dict[int, frozenset[fx.Node]]:
    """By the place of each output that has a gradient, if there are several."""
    results = enumerate(private.tree_leaves(graph.output_node().args))
    outputs = {i: x for i, x in results if isinstance(x, fx.Node) and _is_tracked(x)}
    if len(outputs) < 2:
        return {}
    # Such as `cond`, whose example is that of one branch.
    opaque = (x for x in graph.nodes if private.is_higher_order(x) and not _is_recorded(x))
    anyhow = _leaves(x for node in opaque for x in node.all_input_nodes)
    inputs = {x: _leaves([x]) for x in tracked_inputs(graph)}
    leaves = {i: anyhow | _leaves([x]) for i, x in outputs.items()}
    return {i: frozenset(x for x in inputs if inputs[x] & found) for i, found in leaves.items()}


def edge_to(x: Tensor) -> Edge:
    """Unlike `get_gradient_edge`, it takes a view that was made under `no_grad`."""
    return view.next_functions[0] if (view := x.view_as(x).grad_fn) else (None, 0)


def ends_behind(nodes: Iterable[Node | None]) -> set[Node]:
    """The last nodes on autograd's paths from these."""
    pending, seen = list(nodes), set[Node]()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (x for x, _ in node.next_functions)
    return {node for node in seen if not node.next_functions}


def _leaves(nodes: Iterable[fx.Node]) -> set[Node]:
    tensors = (x for node in nodes for x in examples(node) if x.requires_grad)
    return ends_behind(edge_to(x)[0] if _is_plain(x) else x.grad_fn for x in tensors)


def _is_tracked(node: fx.Node) -> bool:
    return any(x.requires_grad and _is_plain(x) for x in examples(node))


def _is_plain(x: Tensor) -> bool:
    return is_strided(x) and not private.is_tensor_subclass(x)


def _is_recorded(node: fx.Node) -> bool:
    return private.is_checkpoint(node) or private.applies_function(node)
