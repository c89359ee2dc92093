"""The backward pass of a direct graph under `create_graph`.

The traced backward graph cannot be differentiated. So this goes back through the forward graph's calls: a kernel op has
a pullback, and the views and plain layers between those are made again under autograd. Values come from what the
forward pass saved. A higher derivative reads no value that the first does not.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..graph.sizes import symbolic
from ..graph.trace import aten_name, is_fused
from . import snapshot
from .ops import pullback_of
from .pullback import Pullback, Tensors, attached, pulled, with_value
from .specialise import Values, evaluated, with_sizes

_TRACKED = "fusion_tracked"  # in a call's meta: whether a gradient passes to each of its operands
_RESHAPES = ("squeeze", "unsqueeze", "view", private.UNTRACKED_VIEW)


def why_only_first(graph: fx.Graph) -> str:
    """For the rewritten graph, whose fused ops still have their own backward passes."""
    ops = (node.target for node in graph.nodes if is_fused(node))
    for name in (private.schema(op).name for op in ops if op is not snapshot.snapshot):
        forward = getattr(torch.ops.fusion, f"{name.removeprefix('fusion::')}_forward", None)
        if not (forward and pullback_of(forward.default)):
            return f"{name} has only a first"
    return ""


def mark_tracked(graph: fx.Graph, inputs: Sequence[bool]) -> None:
    """Call it while the graph has its calls of `detach`. `inputs` says which need a gradient."""
    tracked = set(compress(graph.find_nodes(op="placeholder"), inputs))
    for node in (node for node in graph.nodes if node.op == "call_function"):
        is_draw = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        passes = not is_draw and aten_name(node.target) != "detach"
        if node.target is operator.getitem and (source := _operands(node)[0]).target is snapshot.forward_op:
            passes = source.meta[_TRACKED][node.args[1]]
        node.meta[_TRACKED] = [passes and x in tracked for x in _operands(node)]
        tracked.update([node] * any(node.meta[_TRACKED]))


def _operands(node: fx.Node) -> list[fx.Node]:
    return [x for x in private.tree_leaves((node.args, node.kwargs)) if isinstance(x, fx.Node)]


def reshaped_result(node: fx.Node) -> fx.Node | None:
    """The result of an op with a pullback that this is, apart from its shape and from copies."""
    if aten_name(node.target) in _RESHAPES:
        return reshaped_result(node.all_input_nodes[0])
    if node.target is not operator.getitem:
        return None
    call, place = cast(tuple[fx.Node, int], node.args)
    if call.target is snapshot.forward_op:
        return reshaped_result(_operands(call)[place])
    return node if pullback_of(call.target) else None


class _Call(NamedTuple):
    node: fx.Node
    operands: Sequence[fx.Node]
    tracked: Sequence[bool]
    results: Sequence[Any]  # nodes, with None for those that nothing reads
    pullback: Pullback | None

    @staticmethod
    def of(node: fx.Node) -> _Call:
        results: list[fx.Node | None] = [node]
        if not isinstance(node.meta["val"], Tensor):
            items = {user.args[1]: user for user in node.users}
            results = list(map(items.get, range(len(node.meta["val"]))))
        make = pullback_of(node.target)
        pullback = make(*fx.map_arg(node.args, lambda _: None)) if make else None
        return _Call(node, _operands(node), node.meta[_TRACKED], results, pullback)

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        given = iter(operands)
        args, kwargs = fx.map_arg((self.node.args, self.node.kwargs), lambda _: next(given))
        with torch.autocast(operands[0].device.type, enabled=False):
            return private.tree_leaves(self.node.target(*args, **kwargs))  # type: ignore[operator]


class ForwardCalls:
    """Those that gradients pass through. The graph gives so many `outputs`, and then what is saved.

    The `kept` outputs are saved too. A derivative that reads one depends on that output, as the caller has it.
    """

    def __init__(self, graph: fx.Graph, values: Values, outputs: int, kept: Sequence[int]) -> None:
        graph, self.values = with_sizes(graph, values), values
        results: Any = graph.output_node().args[0]
        nodes = [x.args[0] if aten_name(x.target) == "detach" else x for x in results]
        self.inputs, self.outputs, self.saved = graph.find_nodes(op="placeholder"), nodes[:outputs], nodes[outputs:]
        self.kept = {reshaped_result(nodes[i]): nodes[i] for i in kept}
        tracked = (x for x in graph.nodes if any(x.meta.get(_TRACKED, ())) and x.target is not operator.getitem)
        self.calls = list(map(_Call.of, tracked))
        self.makers = {y: call for call in self.calls for y in call.results}
        self.reaching = functools.cache(self._reaching)
        for call in self.calls:
            if aten_name(call.node.target) == "slice" and 0 in self.layout(call.operands[0])[1]:
                # A snapshot takes one of the repeated elements, which would get the gradients of all.
                raise NotImplementedError("an input that needs a gradient is an expanded view")

    def layout(self, node: fx.Node) -> Any:
        fake = node.meta["val"]
        return evaluated([list(map(symbolic, each)) for each in (fake.shape, fake.stride())], self.values)

    def _reaching(self, needed: tuple[bool, ...]) -> list[tuple[_Call, list[bool]]]:
        """The calls on the way back to these inputs, each with the operands that are on that way."""
        reached, found = set(compress(self.inputs, needed)), []
        for call in self.calls:
            wanted = [is_tracked and x in reached for x, is_tracked in zip(call.operands, call.tracked, strict=True)]
            if any(wanted):
                found.append((call, wanted))
                reached.update(compress(call.results, wanted) if _copies(call) else call.results)
        return found[::-1]


def _copies(call: _Call) -> bool:
    return call.node.target is snapshot.forward_op


class Walk:
    """One backward pass. `sources` have the inputs' histories, and `saved` the values."""

    def __init__(self, forward: ForwardCalls, sources: Tensors, saved: Sequence[Tensor]) -> None:
        self._forward = forward
        self._sources: dict[fx.Node, Any] = dict(zip(forward.inputs, sources, strict=True))
        self._saved: Mapping[fx.Node, Tensor] = dict(zip(forward.saved, saved, strict=True))

    def gradients(self, grads: Tensors, needed: Sequence[bool]) -> Tensors:
        """Those of the inputs, given those of the outputs."""
        found: dict[fx.Node, Any] = dict(zip(self._forward.outputs, grads, strict=True))
        for call, wanted in self._forward.reaching(tuple(needed)):
            given = [found.pop(y, None) for y in call.results]
            if any(grad is not None for grad in given):
                for x, gradient in compress(zip(call.operands, self._pull(call, given, wanted), strict=True), wanted):
                    if gradient is not None:
                        found[x] = gradient if found.get(x) is None else found[x] + gradient
        return list(map(found.get, self._forward.inputs))

    def _pull(self, call: _Call, grads: Sequence[Any], wanted: Sequence[bool]) -> Tensors:
        if call.pullback:
            known, sources = self._given(call, outputs := list(map(self._output, call.results)))
            return pulled(call.pullback, known, sources, grads, [*wanted, *[False] * len(outputs)])[: len(wanted)]
        if _copies(call):
            return grads
        if aten_name(call.node.target) in _RESHAPES:
            return [grads[0].reshape(self._forward.layout(call.operands[0])[0])]
        # Views of their own, since one operand may depend on another, and may have hooks.
        operands = [x.view_as(x) for x in self._operands_of(call)]
        pairs = [(y, g) for y, g in zip(call.run(operands), grads, strict=True) if g is not None and y.requires_grad]
        if not pairs:
            return [None] * len(wanted)
        results, given = zip(*pairs, strict=True)
        inputs = list(compress(operands, wanted))
        found = iter(torch.autograd.grad(results, inputs, given, create_graph=True, allow_unused=True))
        return [next(found) if is_wanted else None for is_wanted in wanted]

    def _output(self, result: fx.Node) -> Tensor | None:
        """The kept output that has this result's values, in its shape."""
        if (output := self._forward.kept.get(result)) is None:
            return None
        return self._saved[output] if output is result else self._saved[output].reshape(self._forward.layout(result)[0])

    def _given(self, call: _Call, outputs: Tensors) -> tuple[Tensors, Tensors]:
        """What its pullback knows, and its sources."""
        known = map(self._saved.get, (*call.operands, *call.results))
        return [*known, *outputs], [*self._sources_of(call), *outputs]

    def _sources_of(self, call: _Call) -> Tensors:
        return [self._source(x) if tracked else None for x, tracked in zip(call.operands, call.tracked, strict=True)]

    def _operands_of(self, call: _Call) -> list[Tensor]:
        """With their histories, and with their values wherever a derivative reads those."""

        def operand(node: fx.Node, source: Tensor | None) -> Tensor:
            if source is None:
                return self._value(node)
            return with_value(source, self._saved[node]) if node in self._saved else source

        return list(map(operand, call.operands, self._sources_of(call)))

    def _source(self, node: fx.Node) -> Any:
        if node not in self._sources:
            call = self._forward.makers[node]
            if _copies(call):
                return self._source(call.operands[call.results.index(node)])
            if call.pullback:
                values = [y and self._value(y) for y in call.results]
                results = attached(values, call.pullback, *self._given(call, [None] * len(values)))
            else:
                results = call.run(self._operands_of(call))
            self._sources.update(zip(call.results, results, strict=True))
        return self._sources[node]

    def _value(self, node: fx.Node) -> Tensor:
        """One that was not saved is never read."""
        if node in self._saved:
            return self._saved[node].detach()
        (shape, _), fake = self._forward.layout(node), node.meta["val"]
        filling = torch.nan if fake.is_floating_point() else 0
        return torch.empty_strided(shape, [0] * len(shape), dtype=fake.dtype, device=fake.device).fill_(filling)
