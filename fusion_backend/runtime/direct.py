"""Runs a graph without AOTAutograd and Inductor, if they would find nothing to improve in it.

Their wrappers and the Python that they generate take most of a small call's host time.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..graph import sizes
from ..graph.effects import written_by
from ..graph.gradient_flow import Reads, ends_behind
from ..graph.ownership import owner
from ..graph.trace import TensorMeta, aten_name, is_fused
from .execution import Executable, Interpreted, can_execute, taped
from .passes import Passes, drop_idle_calls, memory_of
from .specialise import Values, for_each_size, inline_sizes, with_sizes

_DRAWS = ("empty", "empty_strided", "normal_", "randint", "randn")
_LAYERS = ("linear", "convolution", *(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (2, 3)))
_PRODUCTS = ("addmm", "mm")
_ALIGNMENT = 8  # of a product's sizes, without which Inductor may pad it
_FEW_ELEMENTS = 1 << 22  # on which any kernel takes microseconds
_FEW_TURNED = 1 << 18  # elements, on which a copy to another layout takes little more than its launch
_ON_SIZES = (operator.add, operator.sub, operator.mul, operator.floordiv)

_Call = Callable[..., Any]
_Executor = Callable[[fx.Graph], Executable]
_Traced = tuple[Sequence[fx.Graph], Callable[[Values], _Call]]  # the forward graph is first


def direct_call(module: fx.GraphModule, captured: fx.Graph, inputs: Sequence[Any], on_cuda: bool) -> _Call | None:
    """A function that makes the graph's calls, or None if it has more than fused ops, views, noise and plain layers."""
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    if not all(isinstance(x, Tensor | torch.SymInt) for x in examples) or not all(map(_is_plain, module.graph.nodes)):
        return None
    with private.faking(private.fake_mode_like(inputs)):
        fakes = [TensorMeta.of(x).fake() if isinstance(x, Tensor) else x for x in examples]
        tracked = [fake for fake, x in zip(fakes, inputs, strict=True) if isinstance(x, Tensor) and x.requires_grad]
        if torch.is_grad_enabled() and tracked:
            for fake in tracked:
                fake.requires_grad_()
            traced = _training(
                module, Reads.of(captured), fakes, taped if on_cuda else Interpreted, _tracks_data(inputs)
            )
        else:
            traced = _inference(module, fakes, taped if on_cuda else Interpreted)
    if traced is None:
        return None
    graphs, make = traced
    written = _overwritten_inputs(graphs[0])
    return for_each_size(graphs, examples, lambda values: _versioned(written, make(values)))


def _tracks_data(inputs: Sequence[Any]) -> bool:
    """Whether they come from a leaf that needs a gradient and is no parameter, as a PINN's coordinates do."""
    tracked = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    earlier = (getattr(node, "variable", None) for node in ends_behind(x.grad_fn for x in tracked))
    return any(type(x) is Tensor and x.is_leaf for x in (*tracked, *earlier))


def _training(
    module: fx.GraphModule, reads: Reads, fakes: Sequence[Any], executable: _Executor, tracks_data: bool
) -> _Traced | None:
    if (passes := Passes.traced(module, fakes, reads)) is None:
        return None
    # Higher derivatives may follow then. They need this path, which is worth a few more small launches.
    lenient = tracks_data and not passes.refusal
    if not (_is_final(passes.forward, lenient) and _is_final(passes.backward, lenient)):
        return None
    return (passes.forward, passes.backward), lambda values: passes.function(executable, values)


def _inference(module: fx.GraphModule, fakes: Sequence[Any], executable: _Executor) -> _Traced | None:
    graph = private.trace(module.forward, fakes, pre_dispatch=False)
    outputs = graph.output_node().all_input_nodes
    if not all(isinstance(x.meta.get("val"), Tensor) for x in outputs):
        return None
    inline_sizes(graph)
    drop_idle_calls(graph, kept=outputs)
    # The trace is below autograd, and does not say whether a view of an input was detached.
    if memory_of(outputs) & memory_of(graph.find_nodes(op="placeholder")) or not _is_final(graph):
        return None
    if any(map(_convolves_a_large_copy, graph.nodes)):
        return None

    def make(values: Values) -> _Call:
        run = executable(with_sizes(graph, values)).run
        return lambda *tensors: run(tensors)

    return (graph,), make


def _overwritten_inputs(graph: fx.Graph) -> list[int]:
    """The places of those that a fused op writes to, such as running statistics."""
    written = [written_by(node.target, node) for node in graph.nodes if is_fused(node)]
    memory = memory_of(filter(None, private.tree_leaves(written)))
    return [i for i, node in enumerate(graph.find_nodes(op="placeholder")) if memory & memory_of([node])]


def _versioned(written: Sequence[int], function: _Call) -> _Call:
    """Kernels write through raw pointers, but autograd notices a write to a saved tensor only by its version."""

    def call(*tensors: Tensor) -> Any:
        torch.autograd.graph.increment_version([tensors[i] for i in written])  # first, as this call may save them
        return function(*tensors)

    return call if written else function


def _is_plain(node: fx.Node) -> bool:
    gives_size = node.target in _ON_SIZES or aten_name(node.target) in ("sym_size", "sym_numel")
    return _needs_no_code(node) or aten_name(node.target) in _LAYERS or _counts(node) or _lays_out(node) or gives_size


def _lays_out(node: fx.Node) -> bool:
    """Whether it only gives a tensor other strides."""
    return aten_name(node.target) == "slice_scatter" and aten_name(node.all_input_nodes[0].target) == "empty_strided"


def _counts(node: fx.Node) -> bool:
    """Whether it adds a number to an input of integers, as a batch norm does to count its batches."""
    if aten_name(node.target) != "add_" or len(node.all_input_nodes) != 1:
        return False
    (counter,) = node.all_input_nodes
    return counter.op == "placeholder" and not node.users and counter.meta["example_value"].dtype == torch.int64


def _is_final(graph: fx.Graph, lenient: bool = False) -> bool:
    """Whether each call that Inductor would write code for is small, and reads no other that it could be fused with.

    If `lenient`, small calls may follow each other, and products need not be aligned.
    """
    generated: set[fx.Node] = set()  # with the views of their results
    for node in (node for node in graph.nodes if node.op not in ("placeholder", "output")):
        # PyTorch sorts to sum by index, which takes much longer than Inductor's atomics.
        if not can_execute(node) or aten_name(node.target) == "index_put":
            return False
        follows = not lenient and not generated.isdisjoint(node.all_input_nodes)
        if _needs_no_code(node):
            if follows and _is_view(node):
                generated.add(node)
            continue
        tensors: list[Any] = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
        if aten_name(node.target) in _PRODUCTS:
            static = (n for x in tensors for n in x.shape if not sizes.is_dynamic(n))
            if not lenient and any(sizes.size_hint(n) % _ALIGNMENT for n in static):
                return False
        elif aten_name(node.target) == "convolution":
            # Inductor would add a bias in a kernel of its own, and may make the images channels-last.
            if node.args[2] is not None or not sizes.equal(tensors[1].stride(1), 1):
                return False
        elif aten_name(node.target) != "convolution_backward":
            if follows or not all(map(_is_small, tensors)):
                return False
            generated.add(node)
    return True


def _convolves_a_large_copy(node: fx.Node) -> bool:
    """PyTorch takes three times as long as Inductor to turn images. Only training saves enough on the host for that."""
    if aten_name(node.target) != "convolution":
        return False
    images = owner(node.all_input_nodes[0])
    return not _needs_no_code(images) and sizes.size_hint(images.meta["val"].numel()) > _FEW_TURNED


def _is_small(x: Any) -> bool:
    return isinstance(x, Tensor) and sizes.size_hint(x.numel()) <= _FEW_ELEMENTS


def _needs_no_code(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        source = node.args[0]
        return isinstance(source, fx.Node) and isinstance(node.args[1], int) and source.op == "call_function"
    if not isinstance(node.target, private.OpOverload):
        return node.op in ("placeholder", "output")
    return is_fused(node) or _is_view(node) or aten_name(node.target) in _DRAWS


def _is_view(node: fx.Node) -> bool:
    """Dynamo has no guard on an input's offset in its memory, which `as_strided` depends on."""
    name = aten_name(node.target)
    return name == private.UNTRACKED_VIEW or (name != "as_strided" and getattr(node.target, "is_view", False))
