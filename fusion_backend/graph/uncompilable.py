"""The graphs that PyTorch's compilers get wrong, and that therefore run as they were captured."""

from collections import Counter

from torch import fx

from .. import torch_private as private
from . import sizes
from .naming import op_name, source_of
from .trace import examples, storages_of


def why_eager(graph: fx.Graph) -> str:
    """The reason, or ""."""
    if _attends_to_nothing(graph):
        return "the graph has attention over an empty batch, and runs eagerly"
    if node := _bypassed_function(graph):
        return f"compiling would lose the backward pass or the hook at {source_of(node)}, so the graph runs eagerly"
    return ""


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
