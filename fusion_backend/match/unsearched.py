"""Finds the parts of one of Dynamo's graphs that no pattern is looked for in."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, fx

from .. import torch_private as private
from ..graph import sizes
from ..graph.naming import describe, frames_of, source_of
from .traffic import bodies_of


class Unsearched(NamedTuple):
    sentence: str  # that names the part
    cure: str = ""

    def __str__(self) -> str:
        return f"it is not searched: {self.sentence}" + f"; {self.cure}" * bool(self.cure)


def unsearched(graph: fx.Graph) -> dict[fx.Node, Unsearched]:
    return dict(_unsearched(graph))


def _unsearched(graph: fx.Graph) -> Iterator[tuple[fx.Node, Unsearched]]:
    depth, transform = 0, None
    differentiates = any(
        map(private.is_functorchs_gradient, graph.nodes)
    )  # as `jacrev` does, under a `vmap` of its own
    for node in graph.nodes:
        value, change = node.meta.get("example_value"), private.transforms_entered(node)
        if change > 0 and not depth:
            only_maps = private.enters_vmap(node) and not differentiates
            cure = "call the layers on the whole batch, if they take one" if only_maps else ""
            first = _first_with_line(node)
            transform = Unsearched(f"the code at {source_of(first)} runs under a torch.func transform", cure)
        depth += change
        if private.is_checkpoint(node):
            continue
        if transform and (depth or private.is_functorchs_gradient(node)):  # which `vjp` takes afterwards
            yield node, transform
        elif bodies_of(node):
            cure = "write it in plain ops, if autograd can derive it" if private.applies_function(node) else ""
            yield node, Unsearched(f"the body of {describe(node)} is a graph of its own", cure)
        elif isinstance(value, Tensor) and private.is_functorch_wrapper(value):
            yield node, transform or Unsearched(f"the code at {source_of(node)} runs under a torch.func transform")
        elif node.op != "output" and any(map(_has_sizes_from_data, (node, *node.all_input_nodes))):
            cure = "mask with torch.where and keep the shape"
            yield node, Unsearched(f"the code at {source_of(node)} has sizes that depend on data", cure)


def _has_sizes_from_data(node: fx.Node) -> bool:
    value = node.meta.get("example_value")
    return isinstance(value, Tensor) and not value.is_nested and None in map(sizes.example, value.shape)


def _first_with_line(node: fx.Node) -> fx.Node:
    """The call that starts a transform has none."""
    while not frames_of(node) and node.op != "output":
        node = node.next
    return node
