"""The graphs that PyTorch's compilers get wrong, and that therefore run as they were captured."""

import inspect
from collections import Counter

import torch
from torch import fx

from .. import torch_private as private
from . import sizes
from .gradient_flow import reached_by_outputs
from .naming import frames_of, op_name, source_of
from .spans import find_spans, has_own_derivative
from .trace import examples, storages_of


def why_eager(graph: fx.Graph) -> str:
    """The reason, or ""."""
    if _attends_to_nothing(graph):
        return "the graph has attention over an empty batch, and runs eagerly"
    if node := _bypassed_function(graph):
        return f"compiling would lose the backward pass or the hook at {source_of(node)}, so the graph runs eagerly"
    if private.uses_compiled_autograd() and reached_by_outputs(graph):
        return "compiled autograd would give zeros to what only unused outputs depend on, so the graph runs eagerly"
    return ""


def why_not_captured(graph: fx.Graph) -> str:
    """The reason why even the captured graph is wrong, so that Python has to run the frame. Or ""."""
    if node := _inlined_function(graph):
        return f"Dynamo drops the derivative of the autograd.Function at {source_of(node)}, so the code runs eagerly"
    if node := _function_differentiated_twice(graph):
        return f"Dynamo has no second derivative of the function or hook at {source_of(node)}, so the code runs eagerly"
    return ""


def _inlined_function(graph: fx.Graph) -> fx.Node | None:
    """Under `torch.func`, Dynamo may miss that a tensor needs a gradient, and write only a function's forward pass."""
    wrapped = [node for node in graph.nodes if any(map(private.is_functorch_wrapper, examples(node)))]
    has_tangents = any(map(private.dual_levels_entered, graph.nodes))
    lines = _lines_of(torch.autograd.Function) if wrapped else set()
    for node in wrapped:
        is_inside = any((file, int(line)) in lines for file, line, _ in frames_of(node))
        if is_inside and (has_tangents or any(map(private.needs_any_gradient, examples(node)))):
            return node
    return None


def _function_differentiated_twice(graph: fx.Graph) -> fx.Node | None:
    """Dynamo runs the backward pass of an `autograd.Function`, and in 2.11 a hook, with grad mode off."""
    for span in find_spans(graph) if any(map(private.applies_function, graph.nodes)) else ():
        order = sum(map(has_own_derivative, span.nodes)) + torch.is_grad_enabled()
        if order > 1 and (function := next(filter(private.applies_function, span.nodes), None)):
            return function
    return None


def _lines_of(function: type[torch.autograd.Function]) -> set[tuple[str, int | None]]:
    """Those of the forward passes of all its subclasses."""
    code = getattr(inspect.unwrap(function.forward), "__code__", None)
    own = {(code.co_filename, line) for *_, line in code.co_lines()} if code else set()
    return own.union(*map(_lines_of, function.__subclasses__()))


def _attends_to_nothing(graph: fx.Graph) -> bool:
    """Inductor gives an empty batch strides of 0, which the kernels of attention refuse."""
    calls = (x for x in graph.nodes if "attention" in op_name(x) or private.is_encoder_fast_path(x.target))
    results = (x for node in calls if node.op == "call_function" for x in examples(node))
    return any(not x.is_nested and 0 in map(sizes.example, x.shape) for x in results)


def _bypassed_function(graph: fx.Graph) -> fx.Node | None:
    """An `autograd.Function` that gives a view, as a gradient reversal does, and a hook in PyTorch 2.11.

    AOTAutograd makes an output that shares memory with another, or with an input, a plain view of their common base.
    """
    functions = [node for node in graph.nodes if private.applies_function(node)]
    outputs = [x for node in graph.output_node().all_input_nodes for x in examples(node) if x.requires_grad]
    returned = Counter(memory for x in outputs for memory in storages_of(x))
    given = storages_of(list(map(examples, graph.find_nodes(op="placeholder"))))
    remade = {memory for memory, count in returned.items() if count > 1 or memory in given}
    for node in functions:
        if remade & storages_of(examples(node)) & storages_of(list(map(examples, node.all_input_nodes))):
            return node
    return None
