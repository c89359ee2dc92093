"""Runs a graph without AOTAutograd and Inductor, if they would find nothing to improve in it.

Their wrappers and the Python that they generate take most of a small call's host time.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..graph.effects import written_by
from ..graph.trace import TensorMeta, aten_name
from .execution import Interpreted, can_execute, taped
from .passes import Passes, drop_idle_calls, memory_of

_DRAWS = ("empty", "normal_", "randint", "randn")
_LAYERS = ("linear", "convolution", *(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (2, 3)))
_PRODUCTS = ("addmm", "mm")
_ALIGNMENT = 8  # of a product's sizes, without which Inductor may pad it
_FEW_ELEMENTS = 1 << 22  # on which any kernel takes microseconds


def direct_call(module: fx.GraphModule, inputs: Sequence[Any], on_cuda: bool) -> Callable[..., Any] | None:
    """A function that makes the graph's calls, or None if it has more than fused ops, views, noise and plain layers."""
    # AOTAutograd also tells later graphs which of this one's sizes are symbolic, which spares them a recompilation.
    static = all(isinstance(x, Tensor) for x in inputs)
    if not static or not all(map(_is_plain, module.graph.nodes)):
        return None
    executable = taped if on_cuda else Interpreted
    with private.faking(private.fake_mode_like(inputs)):
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            passes = Passes.traced(module.forward, inputs)
            if passes is None or not (_is_final(passes.forward) and _is_final(passes.backward)):
                return None
            return _versioned(_overwritten_inputs(passes.forward), passes.function(executable))
        graph = private.trace(module.forward, [TensorMeta.of(x).fake() for x in inputs], pre_dispatch=False)
    outputs = graph.output_node().all_input_nodes
    drop_idle_calls(graph, kept=outputs)
    # The trace is below autograd, and does not say whether a view of an input was detached.
    if memory_of(outputs) & memory_of(graph.find_nodes(op="placeholder")) or not _is_final(graph):
        return None
    written, run = _overwritten_inputs(graph), executable(graph).run
    return _versioned(written, lambda *tensors: run(tensors))


def _overwritten_inputs(graph: fx.Graph) -> list[int]:
    """The places of those that a fused op writes to, such as running statistics."""
    written = [written_by(node.target, node) for node in graph.nodes if _is_fused(node)]
    memory = memory_of(filter(None, private.tree_leaves(written)))
    return [i for i, node in enumerate(graph.find_nodes(op="placeholder")) if memory & memory_of([node])]


def _versioned(written: Sequence[int], function: Callable[..., Any]) -> Callable[..., Any]:
    """Kernels write through raw pointers, but autograd notices a write to a saved tensor only by its version."""

    def call(*tensors: Tensor) -> Any:
        torch.autograd.graph.increment_version([tensors[i] for i in written])  # first, as this call may save them
        return function(*tensors)

    return call if written else function


def _is_plain(node: fx.Node) -> bool:
    return _needs_no_code(node) or aten_name(node.target) in _LAYERS or _counts(node)


def _counts(node: fx.Node) -> bool:
    """Whether it adds a number to an input of integers, as a batch norm does to count its batches."""
    if aten_name(node.target) != "add_" or len(node.all_input_nodes) != 1:
        return False
    (counter,) = node.all_input_nodes
    return counter.op == "placeholder" and not node.users and counter.meta["example_value"].dtype == torch.int64


def _is_final(graph: fx.Graph) -> bool:
    """Whether each call that Inductor would write code for is small, and reads no other that it could be fused with."""
    generated: set[fx.Node] = set()  # with the views of their results
    for node in (node for node in graph.nodes if node.op not in ("placeholder", "output")):
        if not can_execute(node):
            return False
        follows = not generated.isdisjoint(node.all_input_nodes)
        if _needs_no_code(node):
            if follows and _is_view(node):
                generated.add(node)
            continue
        tensors: list[Any] = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
        if aten_name(node.target) in _PRODUCTS:
            if any(size % _ALIGNMENT for x in tensors for size in x.shape):
                return False
        elif aten_name(node.target) == "convolution":
            # Inductor would add a bias in a kernel of its own, and may make the images channels-last.
            if node.args[2] is not None or node.all_input_nodes[0].meta["val"].stride(1) != 1:
                return False
        elif aten_name(node.target) != "convolution_backward":
            if follows or not all(isinstance(x, Tensor) and x.numel() <= _FEW_ELEMENTS for x in tensors):
                return False
            generated.add(node)
    return True


def _needs_no_code(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        source = node.args[0]
        return isinstance(source, fx.Node) and isinstance(node.args[1], int) and source.op == "call_function"
    if not isinstance(node.target, private.OpOverload):
        return node.op in ("placeholder", "output")
    return _is_fused(node) or _is_view(node) or aten_name(node.target) in _DRAWS


def _is_fused(node: fx.Node) -> bool:
    return isinstance(node.target, private.OpOverload) and node.target.namespace == "fusion"


def _is_view(node: fx.Node) -> bool:
    """Dynamo has no guard on an input's offset in its memory, which `as_strided` depends on."""
    name = aten_name(node.target)
    return name == private.UNTRACKED_VIEW or (name != "as_strided" and getattr(node.target, "is_view", False))
