"""Finds out which tensors a backward pass reads, by watching autograd save them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any

from torch import Tensor, fx

from .. import torch_private as private
from ..expression.functions import named_arguments
from .trace import CONVOLUTIONS, Trace, aten_name, storages_of


def record_saved(trace: Trace, node: fx.Node, saved: Set[Hashable]) -> None:
    """Notes which of a call's arguments and results its backward pass reads, given the memory that it `saved`."""
    tensors = (x for x in (node, *node.all_input_nodes) if trace.storages(x) & saved)
    trace.saved[node] = [x for x in tensors if x not in _saved_in_vain(trace, node)]


def _saved_in_vain(trace: Trace, node: fx.Node) -> list[Any]:
    """Norms and convolutions save their arguments whichever gradients are wanted, and some only for their shapes."""
    name, op = aten_name(node.target), node.target
    if not (isinstance(op, private.OpOverload) and (name.endswith("_norm") or name in CONVOLUTIONS)):
        return []
    given = named_arguments(op, node.args, node.kwargs)

    def is_tracked(argument: str) -> bool:
        return bool((meta := trace.tensor(given.get(argument))) and meta.requires_grad)

    unread = ["bias", "running_mean", "running_var", *([] if is_tracked("input") else ["weight"])]
    if name in CONVOLUTIONS and not is_tracked("weight"):
        unread.append("input")
    return [given.get(argument) for argument in unread]


def saved_by(calls: Sequence[fx.Node], inputs: Mapping[fx.Node, Any]) -> dict[fx.Node, list[fx.Node]]:
    """Runs the calls on fake `inputs`, and gives the arguments and results that each saves. Use it inside `faking`."""
    values, saved = dict(inputs), {}
    for node in calls:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        with private.noting_saved_tensors() as tensors:
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        saved[node] = storages_of(tensors)

    def results(node: fx.Node) -> Iterable[fx.Node]:
        """Those in a list are picked from it."""
        return [node] if isinstance(values[node], Tensor) else (y for x in node.users for y in results(x))

    def is_in(node: fx.Node, memory: Set[Hashable]) -> bool:
        return isinstance(values[node], Tensor) and not memory.isdisjoint(storages_of(values[node]))

    return {
        node: [x for x in (*node.all_input_nodes, *results(node)) if is_in(x, memory)]
        for node, memory in saved.items()
        if memory
    }
