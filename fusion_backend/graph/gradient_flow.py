"""Which inputs of Dynamo's graph the gradient of each output may reach. In doubt, it does.

Dynamo ran the calls on its examples under autograd, whose own graph knows of views, writes, `detach` and `no_grad`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, fx
from torch.autograd.graph import Node

from .. import torch_private as private
from .trace import examples, is_plain

Edge = tuple[Node | None, int]

# Autograd's nodes that save their result. These derivatives read it pointwise, as those of a row program do:
_POINTWISE = ("Exp", "Expm1", "Reciprocal", "Relu", "Rsqrt", "Sigmoid", "Sqrt", "Tan", "Tanh")
_EXTREMES = ("Amax", "Amin", "Max", "Min")  # and these only compare with it


class Reads(NamedTuple):
    """The inputs and outputs that eager's derivatives read themselves, and not through a view or a copy.

    A higher derivative then depends on their state: on a leaf's `requires_grad`, and on an output's hooks.
    """

    leaves: list[int]  # by their places among the inputs that are tensors
    pointwise: list[int]  # outputs, such as a sigmoid's
    others: list[int]  # outputs, such as a softmax's

    @staticmethod
    def of(graph: fx.Graph) -> "Reads":
        inputs = [x for node in graph.find_nodes(op="placeholder") for x in examples(node)]
        outputs = enumerate(private.tree_leaves(graph.output_node().args))
        makers = {i: y.grad_fn for i, node in outputs for y in examples(node) if y.grad_fn}
        saved = [x for node in _behind(makers.values()) for x in private.saved_by_node(node).values()]
        names = {
            i: x.name().partition("Backward")[0] for i, x in makers.items() if "result" in private.saved_by_node(x)
        }
        return Reads(
            [i for i, x in enumerate(inputs) if x.is_leaf and any(x is y for y in saved)],
            [i for i, name in names.items() if name in _POINTWISE],
            [i for i, name in names.items() if name not in _POINTWISE + _EXTREMES],
        )


def tracked_inputs(graph: fx.Graph) -> list[fx.Node]:
    return [x for x in graph.nodes if x.op in ("placeholder", "get_attr") and _is_tracked(x)]


def reached_by_outputs(graph: fx.Graph) -> dict[int, frozenset[fx.Node]]:
    """By the place of each output that has a gradient. It is empty unless they differ.

    An input that the graph writes to counts as an output. The places go on through the `tracked_inputs`.
    """
    tracked = tracked_inputs(graph)
    written = [x if any(map(private.version, examples(x))) else None for x in tracked]
    results = enumerate([*private.tree_leaves(graph.output_node().args), *written])
    outputs = {i: x for i, x in results if isinstance(x, fx.Node) and _is_tracked(x)}
    if len(outputs) < 2:
        return {}
    # Such as `cond`, whose example is that of one branch.
    opaque = (x for x in graph.nodes if private.is_higher_order(x) and not _is_recorded(x))
    anyhow = _leaves(x for node in opaque for x in node.all_input_nodes)
    unwritten = _leaves(x for x in tracked if x not in written)  # which may since have gone into the others
    inputs = {x: _leaves([x]) - unwritten if x in written else _leaves([x]) for x in tracked}
    reentrant = [x for x in graph.nodes if private.is_checkpoint(x) and x.kwargs.get("use_reentrant") is not False]
    leaves = {i: anyhow | _leaves([x], reentrant) for i, x in outputs.items()}
    reached = {i: frozenset(x for x in inputs if inputs[x] & found) for i, found in leaves.items()}
    return reached if len(set(reached.values())) > 1 else {}


def edge_to(x: Tensor) -> Edge:
    """Unlike `get_gradient_edge`, it takes a view that was made under `no_grad`."""
    return view.next_functions[0] if (view := x.view_as(x).grad_fn) else (None, 0)


def ends_behind(nodes: Iterable[Node | None]) -> set[Node]:
    """The last nodes on autograd's paths from these."""
    return {node for node in _behind(nodes) if not node.next_functions}


def _behind(nodes: Iterable[Node | None]) -> set[Node]:
    pending, seen = list(nodes), set[Node]()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (x for x, _ in node.next_functions)
    return seen


def _leaves(nodes: Iterable[fx.Node], reentrant: Sequence[fx.Node] = ()) -> set[Node]:
    """In eager, a `reentrant` checkpoint is one node of autograd's, which reaches all of its inputs."""
    first = _first_nodes(nodes)
    for checkpoint in reversed(reentrant):
        if not _behind(first).isdisjoint(_first_nodes([checkpoint])):
            first += _first_nodes(checkpoint.all_input_nodes)
    return ends_behind(first)


def _first_nodes(nodes: Iterable[fx.Node]) -> list[Node | None]:
    tensors = (x for node in nodes for x in examples(node) if x.requires_grad)
    return [edge_to(x)[0] if is_plain(x) else x.grad_fn for x in tensors]


def _is_tracked(node: fx.Node) -> bool:
    return any(x.requires_grad and is_plain(x) for x in examples(node))


def _is_recorded(node: fx.Node) -> bool:
    return private.is_checkpoint(node) or private.applies_function(node)
