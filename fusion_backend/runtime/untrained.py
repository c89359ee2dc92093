"""Gives no gradient to what only untrained outputs depend on, as eager does.

A compiled graph is one node of autograd's, which takes zeros for the outputs that the loss does not read. An optimizer
decays a parameter whose gradient is zero, and moves it by its momentum. It leaves one without a gradient alone.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .. import torch_private as private
from ..graph.gradient_flow import Edge, edge_to, reached_by_outputs, tracked_inputs
from .idle import Gradients, real_places, without

_Call = Callable[..., Any]

_COMPILED = ("CompiledFunctionBackward", "FusedGraphBackward")  # AOTAutograd's node, and the direct path's
_COPIES = ("torch::autograd::CopyBackwards", "torch::autograd::CopySlices")  # of its results into written inputs


def sparing_untrained(module: fx.GraphModule, compiler: Callable[[], _Call]) -> _Call:
    """What the `compiler` makes of Dynamo's graph. It is left as it is if all outputs depend on the same inputs."""
    reached = reached_by_outputs(module.graph) if torch.is_grad_enabled() else {}
    if not reached or private.guarded(private.uses_compiled_autograd):  # with which the graph runs eagerly
        return compiler()
    sources, placeholders = tracked_inputs(module.graph), module.graph.find_nodes(op="placeholder")
    attributes = {x: operator.attrgetter(str(x.target))(module) for x in sources if x.op == "get_attr"}
    compiled = compiler()
    watch: _Watch | None = None

    def call(*inputs: Any) -> Any:
        nonlocal watch
        if watch:
            return watch(compiled(*inputs))
        tensors = dict(zip(placeholders, inputs, strict=True)) | attributes
        edges = {x: edge_to(tensors[x]) for x in sources}  # before a write gives it another
        # An output that views an input has that one's node.
        earlier = {y.grad_fn for x in tensors.values() if isinstance(x, Tensor) for y in (x, private.base(x))}
        outputs = compiled(*inputs)
        watch = _Watch()
        for place, each in reached.items():
            found = _behind_result(outputs, [tensors[x] for x in sources], place)
            if end := next((x for x in found if type(x.node).__name__ in _COMPILED and x.node not in earlier), None):
                watch.learn(end, {edges[x] for x in each}, set(edges.values()))
        return watch(outputs)

    return call


class _End(NamedTuple):
    """Where a result's gradient may enter the graph's node."""

    node: Any
    taken: int
    way: Callable[[Sequence[Any]], Tensor] | None  # from any call's outputs to a tensor with that node


def _behind_result(outputs: Sequence[Any], inputs: Sequence[Tensor], place: int) -> Iterator[_End]:
    """Places beyond the outputs are those of written inputs."""
    if place < len(outputs):
        output = operator.itemgetter(place)
        for way in (output, lambda each: private.base(output(each))):
            yield _End(way(outputs).grad_fn, way(outputs).output_nr, way)
    elif (copy := private.base(inputs[place - len(outputs)]).grad_fn) and copy.name() in _COPIES:
        node, taken = copy.next_functions[-1]
        yield _End(node, taken, None)


class _Watch:
    """Hooks the graph's node. It learns from one call how the node takes and gives gradients, which never changes."""

    def __init__(self) -> None:
        self._way: Callable[[Sequence[Any]], Tensor] | None = None
        self._reached = defaultdict[int, set[int]](set)  # for each gradient that it takes, those that it gives
        self._known: set[int] = set()  # of those that it gives

    def learn(self, end: _End, reached: Set[Edge], edges: Set[Edge]) -> None:
        """The `edges` are those of all inputs before the call."""
        self._reached[end.taken] |= {i for i, x in enumerate(end.node.next_functions) if x in reached}
        self._known = {i for i, x in enumerate(end.node.next_functions) if x in edges}
        self._way = end.way or self._way

    def __call__(self, outputs: Sequence[Any]) -> Sequence[Any]:
        if self._way and (node := self._way(outputs).grad_fn):
            node.register_hook(self._drop_zeros)
        return outputs

    def _drop_zeros(self, given: Gradients, taken: Gradients) -> Gradients | None:
        if private.in_compiled_autograd():  # its graph is fixed, with a tensor for each of these gradients
            return None
        trained = real_places(taken)
        if len(trained) == len(taken) or not trained <= self._reached.keys():
            return None
        return without(given, self._known.difference(*(self._reached[i] for i in trained)))
