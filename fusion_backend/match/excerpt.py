"""Cuts a match out of its graph, as the model wrote it and as it is rewritten. Both take the same inputs."""

import operator
from collections.abc import Iterable, Mapping, Set
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from .. import torch_private as private
from ..graph import sizes
from ..graph.aliasing import base_of
from ..graph.effects import Schedule, has_effect
from ..graph.trace import TensorMeta, Trace
from ..index.terms import Term, Terms
from .coverage import read_by
from .protocol import Match
from .storing import dtypes_read, is_only_convolved, is_read_from_memory, is_stored
from .writer import Writer


class Use(NamedTuple):
    """What the rest of the graph does with an output. Inductor need not store one that is `foldable`."""

    dtypes: tuple[torch.dtype, ...]
    differentiated: bool
    foldable: bool


class Surroundings(NamedTuple):
    foldable: tuple[bool, ...]  # for each input, or each item of one that is a call's results
    exposed: tuple[bool, ...]  # likewise, whether the caller can write to it
    uses: tuple[Use, ...]


class Excerpt:
    def __init__(self, match: Match, trace: Trace, terms: Terms, schedule: Schedule) -> None:
        self._match, self._trace, self._terms, self._schedule = match, trace, terms, schedule
        self.pattern, self._replaced = match.pattern, set(match.replaced)
        self.outputs = self._sorted(x for x in self._replaced if not _real_users(x) <= self._replaced)
        self.device, self.autocast = match.device, trace.autocast[match.node].get(match.device.type)

        # The replacement reads one node where the model may compute the same thing twice. For the gradients of
        # the two excerpts to be alike, both then start from what that node is computed from.
        given = set(match.given)
        while True:
            inputs, inner = self._walk([*self._replaced, *match.given], given)
            repeated = {x for x in given for other in inner if self._repeats(other, x, given)}
            if not repeated:
                break
            given -= repeated
        self._inner = self._sorted(inner)
        self._shared = self._walk(match.given, given)[1]
        self.inputs = self._sorted({*inputs, *Writer(trace, schedule).symbols})

    def original(self, fixed: bool = False) -> fx.GraphModule:
        """With `fixed`, sizes are those of the present call, and only the tensors are inputs.

        Each node has the one that it is a copy of as its "origin".
        """
        writer = self._writer(fixed)
        for node in self._inner:
            writer.copy(node)
            writer.source(node)[0].meta["origin"] = node
        return fx.GraphModule({}, writer.finish(self.outputs).graph)

    def rewritten(self, fixed: bool = False, any_layout: bool = False) -> fx.GraphModule:
        """With `any_layout`, an output for convolutions has the layout and the dtype that they would be handed."""
        writer = self._writer(fixed)
        with private.faking(self._trace.mode):
            for node in self._sorted(self._shared):
                writer.copy(node)
            results = self._match.rewrite(writer)
            for node in (node for node in self._inner if node not in self._shared):
                self._match.deliver(writer, node, results) if node in self._replaced else writer.copy(node)
        for node in (x for x in self.outputs if any_layout and is_only_convolved(self._trace, x)):
            writer.replace(node, writer.in_any_layout(node))
        return fx.GraphModule({}, writer.finish(self.outputs).graph)

    def examples(self, values: Mapping[sympy.Symbol, int]) -> list[Any]:
        """The meta or the number for each input, on a call in which those symbols have those values."""

        def example(x: Any) -> Any:
            if isinstance(x, TensorMeta):
                return replace(x, shape=tuple(map(example, x.shape)), strides=tuple(map(example, x.strides)))
            if isinstance(x, torch.SymInt):
                return 0 if sizes.example(x) is None else sizes.size_with(values, x)
            return private.hint(x) if isinstance(x, torch.SymFloat | torch.SymBool) else x

        return [private.tree_map(example, self._trace.meta[node]) for node in self.inputs]

    def surroundings(self) -> Surroundings:
        trace = self._trace
        given = [x for x in self.inputs for _ in private.tree_leaves(trace.meta[x])]
        inputs = tuple(trace.tensor(x) is not None and not is_stored(trace, x) for x in given)
        uses = (
            Use(dtypes_read(trace, x), self.is_differentiated(x), not is_read_from_memory(trace, x))
            for x in self.outputs
        )
        return Surroundings(inputs, tuple(base_of(trace, x).op == "placeholder" for x in given), tuple(uses))

    def dtypes(self) -> set[torch.dtype]:
        """Of all that the model's nodes read and compute."""
        return {x.dtype for x in self.all_meta()}

    def all_meta(self) -> list[TensorMeta]:
        values = private.tree_leaves([self._trace.meta[node] for node in (*self.inputs, *self._inner)])
        return [x for x in values if isinstance(x, TensorMeta)]

    def first_dynamic_size(self) -> torch.SymInt | None:
        """The input behind the first such size of the model's calls."""
        given = {sizes.symbolic(x): x for x in map(self._trace.meta.get, self.inputs) if isinstance(x, torch.SymInt)}
        shapes = (meta.shape for meta in map(self._trace.tensor, self._inner) if meta)
        symbols = (x for shape in shapes for size in shape for x in sorted(sizes.symbols([size]), key=str))
        return next((given[x] for x in symbols if x in given), None)

    def modes(self) -> AbstractContextManager[None]:
        """Those that the match runs in."""
        return self._trace.modes_at(self._match.node)

    def description(self) -> str:
        """What tells apart two matches of the same calls."""
        match = self._match
        return repr((match.family, match.summary, match.node in self._trace.without_grad, self.autocast))

    def is_differentiated(self, output: fx.Node) -> bool:
        """Whether the model may send a gradient to this output. If it does not, the replacement need not take one."""
        term = self._term(output)
        return term is None or term.differentiated

    def _writer(self, fixed: bool) -> Writer:
        writer = Writer(self._trace, self._schedule)
        for node in self.inputs:
            value = self._trace.meta[node]
            if fixed and isinstance(value, torch.SymInt | torch.SymFloat):
                writer.fix(node, private.hint(value))
            else:
                writer.declare(node)
        return writer

    def _walk(self, starts: Iterable[fx.Node], given: Set[fx.Node]) -> tuple[set[fx.Node], set[fx.Node]]:
        """The nodes at which a walk back from `starts` ends, and those that it passes. It follows no mere shape."""
        trace, stretch = self._trace, self._schedule.stretch
        ends, passed, pending = set(), set(), list(starts)
        while pending:
            node = pending.pop()
            repeatable = (node in trace.pure or not has_effect(node)) and stretch[node] == stretch[self._match.node]
            if node not in self._replaced and (node in given or not repeatable or not trace.storages(node)):
                ends.add(node)
            elif node not in passed:
                passed.add(node)
                pending += read_by(node)
        return ends | {x for node in passed for x in node.all_input_nodes} - passed, passed

    def _repeats(self, node: fx.Node, given: fx.Node, all_given: Set[fx.Node]) -> bool:
        term = self._term(given)
        return term is not None and term is self._term(node) and given not in self._walk([node], all_given)[0]

    def _term(self, node: fx.Node) -> Term | None:
        value = self._terms.computed.get(node)
        return value.term if value else None

    def _sorted(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        return sorted(nodes, key=self._schedule.position.__getitem__)


def _real_users(node: fx.Node) -> set[fx.Node]:
    """Without the results of a call that nothing reads, such as a pool's indices."""
    return {user for user in node.users if user.users or user.target is not operator.getitem}
