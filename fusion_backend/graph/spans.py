"""Finds the spans of Dynamo's graph: the calls under a `torch.func` transform, or behind a derivative that it takes.

Such calls only make sense together. So a span is traced as one, where every other node is traced by itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
import torch.nn.functional as F
from torch import fx

from .. import torch_private as private
from .naming import describe, frames_of, source_of
from .plain_calls import is_defined_by_torch
from .trace import examples, storages_of

_OBSERVERS = ("register_hook", "retain_grad")


class Unsearchable(Exception):
    """No part of a graph can be fused. The message is the reason."""


@dataclass(frozen=True, eq=False)
class Span:
    """Its nodes follow each other in the graph, apart from inputs and numbers that are declared between them."""

    nodes: Sequence[fx.Node]

    @property
    def inputs(self) -> list[fx.Node]:
        inside = set(self.nodes)
        return list(dict.fromkeys(x for node in self.nodes for x in node.all_input_nodes if x not in inside))

    @property
    def outputs(self) -> list[fx.Node]:
        inside = set(self.nodes)
        return [node for node in self.nodes if not inside.issuperset(node.users)]

    @property
    def stacked_weights(self) -> list[fx.Node]:
        """The inputs from which a `vmap` gives each network of an ensemble the weight of a layer."""
        weights = (x for node in self.nodes if node.target is F.linear for x in node.all_input_nodes[1:2])
        return [x for weight in weights if private.batches(weight) for x in weight.all_input_nodes if x in self.inputs]

    @property
    def differentiates_plain_tensors(self) -> bool:
        """Whether its derivatives would reach fused ops, if it stayed as it is. Those of `torch.func` cannot."""
        return any(_is_inner_derivative(x) or private.dual_levels_entered(x) for x in self.nodes)

    @property
    def name(self) -> str:
        if not any(map(private.transforms_entered, self.nodes)):
            derivative = next(filter(_is_inner_derivative, self.nodes), None)
            return describe(derivative) if derivative else f"the forward-mode derivative at {self._source}"
        return f"the torch.func transform at {self._source}"

    @property
    def obstacle(self) -> str:
        """Why a trace would lose something, or ""."""
        for node in self.nodes:
            if private.applies_function(node):
                return "has an autograd.Function"
            if private.switches_autocast(node):
                return "switches autocast"
            if node.target in _OBSERVERS or not _is_traceable(node):
                return f"has {describe(node)}, which is no plain ATen call"
            if private.makes_symbols(node) or node.target == "item":
                return f"has {describe(node)}, which depends on data"
            if node.target == "requires_grad_" and node.args[0] not in self.nodes:
                return f"calls {describe(node)} on a tensor from outside"
        if any(private.is_functorch_wrapper(x) for node in self.outputs for x in examples(node)):
            return "leaves a wrapped tensor to the code after it"
        return ""

    @property
    def _source(self) -> str:
        """The calls that start a transform have no line."""
        return source_of(next(filter(frames_of, self.nodes), self.nodes[0]))


def find_spans(graph: fx.Graph) -> list[Span]:
    """Those that overlap are one."""
    nodes = [node for node in graph.nodes if node.op.startswith("call") and not private.only_logs(node)]
    ranges = [*_ranges(nodes), *(_behind(nodes, i) for i, node in enumerate(nodes) if _is_inner_derivative(node))]
    for i, node in reversed(list(enumerate(nodes))):
        if node.target is torch.autograd.grad and any(i in x for x in ranges):  # any other needs all its paths too
            ranges.append(_behind(nodes, i))
    merged = list[range]()
    for found in sorted(ranges, key=lambda x: x.start):
        if merged and found.start < merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, found.stop))
        else:
            merged.append(found)
    return [Span(_without_outer_numbers(nodes[x.start : x.stop])) for x in merged]


def _ranges(nodes: Sequence[fx.Node]) -> Iterator[range]:
    """Those of the transforms."""
    position, depth, start = {node: i for i, node in enumerate(nodes)}, 0, 0
    for i, node in enumerate(nodes):
        change = private.transforms_entered(node) + private.dual_levels_entered(node)
        start, depth = start if depth else i, depth + change
        if change and not depth:
            before, after = (_setting_up(x) for x in (nodes[:start][::-1], nodes[i + 1 :]))
            yield range(start - before, i + 1 + after)
        for source in node.all_input_nodes if not depth else ():  # as when `vjp` pulls back afterwards
            if any(map(private.is_functorch_wrapper, examples(source))):
                yield range(position.get(source, i), i + 1)


def _behind(nodes: Sequence[fx.Node], last: int) -> range:
    """For a call of `autograd.grad`. It starts with the first reader of what that differentiates by, or of a view."""
    memory = storages_of(list(map(examples, _differentiated_by(nodes[last]))))
    readers = (i for i, x in enumerate(nodes) if memory & storages_of(list(map(examples, x.all_input_nodes))))
    return _in_one_grad_mode(nodes, range(next(readers, last), last + 1))


def _in_one_grad_mode(nodes: Sequence[fx.Node], found: range) -> range:
    """Grown, if it can be, so that it ends in the grad mode that it starts in."""
    modes = [torch.is_grad_enabled()]  # before each node
    for node in nodes:
        modes.append(bool(node.args[0]) if private.switches_grad_mode(node) else modes[-1])
    earlier = (range(i, found.stop) for i in reversed(range(found.start + 1)))
    later = (range(found.start, i) for i in range(found.stop, len(modes)))
    return next((x for x in chain(earlier, later) if modes[x.start] == modes[x.stop]), found)


def _setting_up(nodes: Sequence[fx.Node]) -> int:
    """How many of the first nodes only prepare for a transform, or tidy up after one."""
    return next((i for i, node in enumerate(nodes) if not private.sets_up_transform(node)), len(nodes))


def has_own_derivative(node: fx.Node) -> bool:
    """Whether it takes a gradient that can be differentiated again."""
    is_gradient = node.target is torch.autograd.grad or private.is_functorchs_gradient(node)
    return is_gradient and bool(node.kwargs.get("create_graph") or any(node.args[4:5]))


def _is_inner_derivative(node: fx.Node) -> bool:
    """Whether it is an `autograd.grad` that the backward pass of a fused op cannot serve."""
    if node.target is not torch.autograd.grad:
        return False
    return has_own_derivative(node) or any(x.op != "placeholder" for x in _differentiated_by(node))


def _differentiated_by(derivative: fx.Node) -> list[fx.Node]:
    return private.tree_leaves(derivative.args[1:2] or derivative.kwargs["inputs"])


def _without_outer_numbers(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Sizes and Python floats that need nothing from the span are computed before it."""
    inside: dict[fx.Node, None] = {}
    for node in nodes:
        is_number = isinstance(node.meta.get("example_value"), private.Symbolic | torch.Size)
        is_number = (is_number and not private.makes_symbols(node)) or private.is_numpy_arithmetic(node.target)
        reads_data = node.target == "item" and private.python_float(node.all_input_nodes[0]) is None
        if not is_number or reads_data or not inside.keys().isdisjoint(node.all_input_nodes):
            inside[node] = None
    return list(inside)


def _is_traceable(node: fx.Node) -> bool:
    is_autograds = node.target in (torch.autograd.grad, "requires_grad_") or private.switches_grad_mode(node)
    is_functorchs = private.is_functorchs_own(node) or private.sets_up_transform(node)
    return is_autograds or is_functorchs or is_defined_by_torch(node) or private.reads_data_attribute(node)
