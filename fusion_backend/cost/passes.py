"""Traces both passes of an excerpt into the ATen calls that Inductor would start from, and kernel ops."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..graph.ownership import owner
from ..graph.trace import TensorMeta, aten_name
from ..match.excerpt import Surroundings

aten = torch.ops.aten

_NORMS = ("layer_norm", "group_norm", "batch_norm")  # which Inductor takes apart, beside all that is not in core ATen
# Of those, Inductor keeps these whole, or they are views either way.
_KEPT = ("sum", "baddbmm", "t", "transpose", "unbind", "split", private.UNTRACKED_VIEW)


@dataclass(frozen=True)
class Joint:
    graph: fx.Graph
    backward: set[fx.Node]
    # The inputs, the results and their gradients that Inductor could compute or use in a kernel outside the excerpt.
    foldable: set[fx.Node]

    @property
    def saved(self) -> set[fx.Node]:
        """What the backward pass reads of the forward pass's."""
        calls = (node for node in self.backward if node.op != "output")
        return {owner(x) for node in calls for x in node.all_input_nodes} - self.backward

    @property
    def outputs(self) -> set[fx.Node]:
        return set(map(owner, self.graph.output_node().all_input_nodes))


def joint(module: fx.GraphModule, inputs: Sequence[Any], around: Surroundings) -> Joint:
    """`inputs` are static `TensorMeta` and numbers, or tuples of those. Outputs are cast as they are read."""
    uses = [use for use in around.uses for _ in use.dtypes]

    def both(*values: Any) -> tuple[Sequence[Any], ...]:
        tracked = [isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled() for x in values]
        # A call may write to an input, which autograd forbids for a leaf.
        leaves = (private.untracked_view(x) if yes else x for x, yes in zip(values, tracked, strict=True))
        outputs = module(*private.tree_map(lambda _: next(leaves), inputs))
        outputs = [y.to(dtype) for y, use in zip(outputs, around.uses, strict=True) for dtype in use.dtypes]
        graded = (use.differentiated and y.requires_grad for y, use in zip(outputs, uses, strict=True))
        given = [torch.empty_like(y) if yes else None for y, yes in zip(outputs, graded, strict=True)]
        grads: list[Tensor | None] = [None] * len(values)
        if pairs := [(y, grad) for y, grad in zip(outputs, given, strict=True) if grad is not None]:
            places = [i for i, yes in enumerate(tracked) if yes]
            with torch.autograd.set_multithreading_enabled(False), torch.autograd.set_detect_anomaly(False):
                results, seeds = zip(*pairs, strict=True)
                found = torch.autograd.grad(results, [values[i] for i in places], seeds, allow_unused=True)
            for i, grad in zip(places, found, strict=True):
                grads[i] = grad
        return outputs, given, grads

    with private.faking(private.FakeTensorMode(allow_non_fake_inputs=True)):
        flat = private.tree_leaves(inputs)
        fakes = [x.fake().requires_grad_(x.requires_grad) if isinstance(x, TensorMeta) else x for x in flat]
        graph = private.trace(both, fakes, pre_dispatch=False, decompositions=_decompositions())
    graph.eliminate_dead_code()
    results: Any = graph.output_node().args[0]
    outputs, given, grads = results
    ends = [*zip(graph.find_nodes(op="placeholder"), grads, strict=True), *zip(outputs, given, strict=True)]
    foldable = (*around.foldable, *(use.foldable for use in uses))
    loose = {owner(x) for pair, yes in zip(ends, foldable, strict=True) if yes for x in pair if x}
    first = next(filter(None, given), None)
    return Joint(graph, set(dropwhile(lambda node: node is not first, graph.nodes)), loose)


@functools.cache
def _decompositions() -> dict[Any, Any]:
    """A pointwise op such as `silu_backward` is one step either way, and traces faster whole."""
    norms = {op: function for op, function in private.decomposition_table.items() if _is_norm(op)}
    table = {**private.core_aten_decompositions(), **norms}
    whole = {op for op in table if torch.Tag.pointwise in op.tags or op.is_view or aten_name(op) in _KEPT}
    whole |= {op for op in table if "attention" in op.name() or "_like" in op.name()}
    biases = {aten.convolution.default: _convolution, aten.convolution_backward.default: _convolution_backward}
    return {op: function for op, function in table.items() if op not in whole} | biases


def _is_norm(op: Any) -> bool:
    return any(name in aten_name(op) for name in _NORMS)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """Inductor adds the bias by itself."""
    if bias is None:
        return NotImplemented
    return aten.convolution(x, weight, None, *options) + bias.view(-1, *[1] * (x.dim() - 2))


def _convolution_backward(grad: Tensor, *arguments: Any) -> Any:
    *options, (of_input, of_weight, of_bias) = arguments
    if not of_bias:
        return NotImplemented
    grads = aten.convolution_backward(grad, *options, [of_input, of_weight, False])
    return *grads[:2], grad.sum([0, *range(2, grad.dim())])


def tensors_of(node: fx.Node) -> list[Tensor]:
    return [x for x in private.tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]


def bytes_of(tensor: Tensor) -> int:
    """Without what is repeated. Inductor keeps a pool's choices, the only large integers here, in a byte each."""
    elements = math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size)
    return elements * (1 if tensor.dtype == torch.int64 else tensor.itemsize)
