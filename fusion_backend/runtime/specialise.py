"""Gives a graph with dynamic sizes a static copy for each set of values that they take."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..graph import sizes

Values = Mapping[sympy.Expr, sympy.Integer]  # of the graph's inputs that are sizes
_Call = Callable[..., Any]

_MOST_COPIES = 1024  # as many as the launcher keeps plans of an op


def inline_sizes(graph: fx.Graph) -> None:
    """Writes each size as a formula into the calls that take it. Only tensors are left among the inputs."""

    def is_size(node: fx.Node) -> bool:
        return isinstance(node.meta.get("val"), torch.SymInt)

    for node in graph.nodes:
        arguments = fx.map_arg((node.args, node.kwargs), lambda x: sizes.symbolic(x.meta["val"]) if is_size(x) else x)
        node.args, node.kwargs = arguments
    for node in filter(is_size, list(graph.nodes)):
        graph.erase_node(node)


def evaluated(nested: Any, values: Values) -> Any:
    return fx.node.map_aggregate(nested, lambda x: int(x.xreplace(values)) if isinstance(x, sympy.Expr) else x)


def with_sizes(graph: fx.Graph, values: Values) -> fx.Graph:
    static, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        copy = copies[node] = static.node_copy(node, copies.__getitem__)
        copy.args, copy.kwargs = evaluated((copy.args, copy.kwargs), values)
    return static


def for_each_size(graphs: Sequence[fx.Graph], inputs: Sequence[Any], make: Callable[[Values], _Call]) -> _Call | None:
    """A function of the `inputs`, which has what `make` gives for their sizes run on their tensors.

    It is None if those sizes do not decide all that the graphs have. The first graph gives the outputs.
    """
    is_tensor = [isinstance(x, Tensor) for x in inputs]
    is_size = [not x for x in is_tensor]
    given = list(map(sizes.symbolic, compress(inputs, is_size)))
    tensors = private.tree_leaves([node.meta.get("val") for graph in graphs for node in graph.nodes])
    arguments = private.tree_leaves([(node.args, node.kwargs) for graph in graphs for node in graph.nodes])
    needed = sizes.symbols(size for x in tensors if isinstance(x, Tensor) for size in x.shape)
    if not needed.union(*(x.free_symbols for x in arguments if isinstance(x, sympy.Expr))) <= set(given):
        return None
    if not given:
        return make({})

    outputs: Any = graphs[0].output_node().args[0]
    dynamic = [{i for i, n in enumerate(x.meta["val"].shape) if sizes.is_dynamic(n)} if x else set() for x in outputs]

    @functools.lru_cache(_MOST_COPIES)
    def function(*numbers: int) -> _Call:
        return make({x: sympy.Integer(number) for x, number in zip(given, numbers, strict=True) if x.is_Symbol})

    def call(*values: Any) -> Any:
        results = function(*compress(values, is_size))(*compress(values, is_tensor))
        for result, dims in zip(results, dynamic, strict=False):  # what the graph saves comes after its outputs
            if dims:
                private.pass_on_dynamic(result, dims)
        return results

    return call
