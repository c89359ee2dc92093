"""Describes a linear layer whose result is cut in two, as for a gated activation, as two layers.

The model's own nodes stay in the graph, unused. The rewrite goes back to them wherever no match takes the two layers.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..expression.functions import FUNCTIONS, all_arguments
from .effects import has_effect
from .expand import inherit_meta
from .trace import TensorMeta, Trace, aten_name, aten_op

aten = torch.ops.aten

_SPLITS = ("chunk", "split", "split_with_sizes", "tensor_split")


def halve_layers(trace: Trace) -> None:
    for node in trace.graph.find_nodes(op="call_function", target=aten.linear.default):
        if (halves := _halves(trace, node)) and _is_undisturbed(trace, node, halves):
            _describe(trace, node, halves)


def _halves(trace: Trace, layer: fx.Node) -> Sequence[fx.Node]:
    """The two views of the layer's result, if nothing else reads that, and only pointwise code reads them."""
    _, weight, bias = map(trace.tensor, all_arguments(aten.linear.default, layer.args, layer.kwargs))
    shape, users = trace.meta[layer].shape, list(layer.users)
    if not weight or len(weight.shape) != 2 or not isinstance(shape[-1], int) or (bias and bias.shape != shape[-1:]):
        return ()
    half, starts = shape[-1] // 2, dict[fx.Node, Any]()
    if len(users) == 1 and aten_name(users[0].target) in _SPLITS and len(trace.meta[users[0]]) == 2:
        starts = {x: half * x.args[1] for x in users[0].users if x.target is operator.getitem}  # type: ignore[operator]
    elif len(users) == 2:
        starts = {x: max(0, at + shape[-1]) if at < 0 else at for x in users if isinstance(at := _start(x), int)}
    halves = sorted(starts, key=starts.__getitem__)
    fits = [starts[x] for x in halves] == [0, half] and all(2 * trace.meta[x].shape[-1] == shape[-1] for x in halves)
    return halves if fits and all(_is_pointwise(user) for x in halves for user in x.users) else ()


def _start(node: fx.Node) -> Any:
    """That of a slice without a step, or None."""
    op: Any = node.target
    if op not in (aten.slice.Tensor, aten.narrow.default):
        return None
    _, _, start, _, *step = all_arguments(op, node.args, node.kwargs)
    return start or 0 if step in ([], [1]) else None


def _is_pointwise(node: fx.Node) -> bool:
    op = aten_op(node.target)
    return bool(op and (torch.Tag.pointwise in op.tags or aten_name(op) in FUNCTIONS) and not op.is_view)


def _is_undisturbed(trace: Trace, layer: fx.Node, halves: Sequence[fx.Node]) -> bool:
    """Whether nothing can change a tensor or a mode between the layer and the last use of its halves."""
    node, pending = layer, {*halves, *(user for x in halves for user in x.users)}
    while pending:
        pending.discard(node := node.next)
        draws = torch.Tag.nondeterministic_seeded in getattr(aten_op(node.target), "tags", ())
        if has_effect(node) and node not in trace.pure and not (draws and not node.all_input_nodes):
            return False
    return True


def _describe(trace: Trace, layer: fx.Node, halves: Sequence[fx.Node]) -> None:
    x, *parameters = all_arguments(aten.linear.default, layer.args, layer.kwargs)

    def call(target: Any, arguments: tuple[Any, ...], meta: Any) -> fx.Node:
        node = trace.graph.call_function(target, arguments)
        inherit_meta(layer, node)
        trace.meta[node], trace.origins[node] = meta, trace.origins[layer]
        trace.autocast[node] = trace.autocast[layer]
        if layer in trace.without_grad:
            trace.without_grad.add(node)
        if target is operator.getitem:
            trace.pure.add(node)
        return node

    def halved(parameter: fx.Node) -> list[fx.Node]:
        whole: TensorMeta = trace.meta[parameter]
        half = replace(whole, shape=(whole.shape[0] // 2, *whole.shape[1:]))
        both = call(aten.chunk.default, (parameter, 2), [half, half])
        return [call(operator.getitem, (both, i), half) for i in range(2)]

    with trace.graph.inserting_before(layer):
        pieces = [halved(parameter) for parameter in parameters if parameter is not None]
    for half, *its_parameters in zip(halves, *pieces, strict=True):
        meta = trace.meta[half]
        with private.faking(trace.mode), trace.graph.inserting_after(half):
            dense: Tensor = torch.empty_like(meta.fake()).requires_grad_(meta.requires_grad)
            node = call(aten.linear.default, (x, *its_parameters), TensorMeta.of(dense))
        half.replace_all_uses_with(node)
        trace.described[node] = half
