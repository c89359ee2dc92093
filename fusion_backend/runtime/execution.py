"""Runs a graph of ATen and fused calls with static sizes just as it stands."""

import operator
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..expression.functions import all_arguments
from .tape import Call, Slot, Tape


class Executable(Protocol):
    def run(self, inputs: Sequence[Tensor], /) -> Sequence[Any]: ...

    def consume(self, inputs: list[Tensor], /) -> Sequence[Any]:
        """Empties the list, so that each input is freed after its last use."""


def can_execute(node: fx.Node) -> bool:
    """Whether it calls an op that takes single values and flat lists, and gives nothing but tensors."""
    if not isinstance(node.target, private.OpOverload):
        return node.target is operator.getitem
    schema = private.schema(node.target)
    gives_tensors = all(isinstance(_item_type(x.type), torch.TensorType) for x in schema.returns)
    return gives_tensors and not any(_item_type(x.type).containedTypes() for x in schema.arguments)


def _item_type(kind: Any) -> Any:
    for wrapper in (torch.OptionalType, torch.ListType, torch.OptionalType):
        kind = kind.getElementType() if isinstance(kind, wrapper) else kind
    return kind


def taped(graph: fx.Graph) -> Executable:
    """It needs the launcher."""
    values: dict[fx.Node, Any] = {node: Slot() for node in graph.find_nodes(op="placeholder")}
    inputs, calls = list(values.values()), []
    for node in (node for node in graph.nodes if node.op == "call_function"):
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target is operator.getitem:
            values[node] = operator.getitem(*args)
            continue
        results = node.meta.get("val") if private.schema(node.target).returns else ()
        values[node] = private.tree_map(lambda _: Slot(), results)
        calls.append(Call(node.target, all_arguments(node.target, args, kwargs), private.tree_leaves(values[node])))
    outputs: Any = graph.output_node().args[0]
    return Tape(inputs, calls, [node and values[node] for node in outputs])


class Interpreted:
    """For the CPU, where fused ops run their references and need no C++ compiler."""

    def __init__(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            node.meta = {}  # which has fake tensors
        self._module = fx.GraphModule({}, graph)

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Any]:
        return self.consume(list(inputs))

    def consume(self, inputs: list[Tensor]) -> Sequence[Any]:
        interpreter = fx.Interpreter(self._module)
        interpreter.extra_traceback = False
        with torch.autocast("cpu", enabled=False):
            outputs: Sequence[Any] = interpreter.boxed_run(inputs)
        return outputs
