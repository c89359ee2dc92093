"""Gives no gradient to what only untrained outputs depend on, as eager does.

A compiled graph is one node of autograd's, which takes zeros for the outputs that the loss does not read. An optimizer
decays a parameter whose gradient is zero, and moves it by its momentum. It leaves one without a gradient alone.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import Node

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
        earlier = {y.grad_fn for x in tensors.values() if isinstance(x, Tensor) for y in (x, private.base(x))}
        outputs = compiled(*inputs)
        by_place = {place: {edges[x] for x in each} for place, each in reached.items()}
        watch = _Watch(outputs, [tensors[x] for x in sources], earlier, set(edges.values()), by_place)
        return watch(outputs)

    return call


class _Watch:
    """Hooks the graph's node. It learns from one call how the node takes and gives gradients, which never changes."""

    def __init__(
        self,
        outputs: Sequence[Any],
        inputs: Sequence[Tensor],
        earlier: Set[Node | None],
        edges: Set[Edge],
        reached: Mapping[int, Set[Edge]],
    ) -> None:
        """The `edges` are those of the `inputs` before the call. An output that views one has an `earlier` node."""
        self._way: tuple[int, bool] | None = None  # an output of the node, or one that is a view of such
        self._reached = defaultdict[int, set[int]](set)  # for each gradient that it takes, those that it gives
        self._known: set[int] = set()  # of those that it gives

        def learn(node: Any, taken: int, ends: Set[Edge]) -> bool:
            if is_ours := type(node).__name__ in _COMPILED and node not in earlier:
                self._reached[taken] |= {i for i, x in enumerate(node.next_functions) if x in ends}
                self._known = {i for i, x in enumerate(node.next_functions) if x in edges}
            return is_ours

        for place, ends in reached.items():
            if place < len(outputs):
                for is_view, result in ((False, outputs[place]), (True, private.base(outputs[place]))):
                    if learn(result.grad_fn, result.output_nr, ends):
                        self._way = place, is_view
                        break
            elif (copy := private.base(inputs[place - len(outputs)]).grad_fn) and copy.name() in _COPIES:
                node, taken = copy.next_functions[-1]
                learn(node, taken, ends)

    def __call__(self, outputs: Sequence[Any]) -> Sequence[Any]:
        if self._way:
            place, is_view = self._way
            if node := (private.base(outputs[place]) if is_view else outputs[place]).grad_fn:
                node.register_hook(self._drop_zeros)
        return outputs

    def _drop_zeros(self, given: Gradients, taken: Gradients) -> Gradients | None:
        if private.in_compiled_autograd():  # its graph is fixed, with a tensor for each of these gradients
            return None
        trained = real_places(taken)
        if len(trained) == len(taken) or not trained <= self._reached.keys():
            return None
        return without(given, self._known.difference(*(self._reached[i] for i in trained)))
