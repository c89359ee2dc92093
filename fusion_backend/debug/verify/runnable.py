"""Runs a graph node by node, and closes the model's `with` blocks if one fails."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from ... import torch_private as private
from ...pipeline import Outcome

# Is given a function that runs one node, and gives the node's value.
Step = Callable[[Callable[[], Any]], Any]


@dataclass(frozen=True)
class Runnable:
    """It keeps no fake tensors, and does not change when a graph is installed in the module."""

    module: nn.Module
    graph: fx.Graph
    bodies: Mapping[fx.Node, "Runnable"] = field(default_factory=dict)  # of checkpoints, which run as plain calls

    @staticmethod
    def of(outcome: Outcome, copy_of: Callable[[Outcome], fx.Graph]) -> "Runnable":
        """`copy_of` gives a graph of its own for the outcome, and for each body."""
        graph, outcomes, bodies = copy_of(outcome), {body.module: body for body in outcome.bodies.values()}, {}
        for node in graph.nodes:
            node.meta = {}
            if private.is_checkpoint(node) and (body := outcomes.get(held(outcome.module, node.all_input_nodes[0]))):
                bodies[node] = Runnable.of(body, copy_of)
        return Runnable(outcome.module, graph, bodies)

    def attributes(self) -> dict[str, Tensor]:
        """The tensors that are not among the inputs, such as those of a compiled optimizer."""
        values = {str(node.target): held(self.module, node) for node in self.graph.find_nodes(op="get_attr")}
        own = {name: x for name, x in values.items() if isinstance(x, Tensor)}
        return own | {name: x for body in self.bodies.values() for name, x in body.attributes().items()}

    def __call__(self, *inputs: Any, spares: Mapping[int, Tensor] | None = None, step: Step | None = None) -> Any:
        """`spares` has tensors to use in place of attributes, by the attributes' ids."""
        return _Interpreter(self, spares or {}, step or (lambda run: run())).run(*inputs)


def held(module: nn.Module, node: fx.Node) -> Any:
    """The value of a `get_attr` node."""
    return operator.attrgetter(str(node.target))(module)


def copied(graph: fx.Graph, copies: dict[fx.Node, fx.Node] | None = None) -> fx.Graph:
    """Fills `copies` with the copy of each node."""
    result = fx.Graph()
    result.output(result.graph_copy(graph, {} if copies is None else copies))
    return result


class _Interpreter(fx.Interpreter):
    def __init__(self, runnable: Runnable, spares: Mapping[int, Tensor], step: Step) -> None:
        super().__init__(runnable.module, graph=runnable.graph)
        self.extra_traceback = False
        self._bodies, self._spares, self._step = runnable.bodies, spares, step

    def run_node(self, node: fx.Node) -> Any:
        try:
            return self._value(node)
        except BaseException:
            self._close_blocks(node)
            raise

    def _value(self, node: fx.Node) -> Any:
        if node in self._bodies:
            inputs: Sequence[Any] = fx.map_arg(node.args[1:], self.env.__getitem__)
            return self._bodies[node](*inputs, spares=self._spares, step=self._step)
        value = self._step(lambda: super(_Interpreter, self).run_node(node))
        return self._spares.get(id(value), value) if node.op == "get_attr" else value

    def _close_blocks(self, failed: fx.Node) -> None:
        """A `with` block is two calls in the graph, which take no tensors. So all such calls that are left are made."""
        for node in _after(failed):
            is_op = isinstance(node.target, private.OpOverload | private.OpOverloadPacket)
            known = all(x in self.env for x in node.all_input_nodes)
            if node.op != "call_function" or is_op or not known:
                continue
            if not any(isinstance(x, Tensor) for x in private.tree_leaves([self.env[x] for x in node.all_input_nodes])):
                with contextlib.suppress(Exception):  # the first error is the one to report
                    self.env[node] = super().run_node(node)


def _after(node: fx.Node) -> Iterator[fx.Node]:
    while node.op != "output":
        yield (node := node.next)
