"""Finds the parts of one of Dynamo's graphs that no pattern is looked for in."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, fx

from .. import torch_private as private
from ..graph import sizes
from ..graph.naming import describe, source_of
from .traffic import bodies_of


class Unsearched(NamedTuple):
    sentence: str  # that names the part
    cure: str = ""

    def __str__(self) -> str:
        return f"it is not searched: {self.sentence}" + f"; {self.cure}" * bool(self.cure)


def unsearched(graph: fx.Graph, unflattened: Mapping[fx.Node, str]) -> dict[fx.Node, Unsearched]:
    """`unflattened` is the trace's."""
    return dict(_unsearched(graph, unflattened))


def _unsearched(graph: fx.Graph, unflattened: Mapping[fx.Node, str]) -> Iterator[tuple[fx.Node, Unsearched]]:
    for node in graph.nodes:
        if node in unflattened:
            yield node, Unsearched(unflattened[node])
        elif private.is_checkpoint(node):
            continue
        elif bodies_of(node):
            cure = "write it in plain ops, if autograd can derive it" if private.applies_function(node) else ""
            yield node, Unsearched(f"the body of {describe(node)} is a graph of its own", cure)
        elif node.op != "output" and any(map(_has_sizes_from_data, (node, *node.all_input_nodes))):
            cure = "mask with torch.where and keep the shape"
            yield node, Unsearched(f"the code at {source_of(node)} has sizes that depend on data", cure)


def _has_sizes_from_data(node: fx.Node) -> bool:
    value = node.meta.get("example_value")
    return isinstance(value, Tensor) and not value.is_nested and None in map(sizes.example, value.shape)
