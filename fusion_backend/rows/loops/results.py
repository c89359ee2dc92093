"""What the graph needs of a loop's turns, and how the results of a scan become those tensors."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from ...graph import sizes
from ...graph.effects import has_effect
from ...index import layout
from ...index.terms import Holder
from ...match.search import Search
from ...match.writer import Writer, Written
from ...torch_private import untracked_view
from ..ir import Value
from .gathering import Gathering, gatherings
from .program import BodyProgram
from .totals import RunningTotal


class Results:
    """The loop gives the `single` nodes and the `gatherings`. Its `kept` calls still run, and read what it gives.

    Its rewrite gives the `finals`, the `stacks`, and then each turn of the `unbound` ones among those.
    """

    def __init__(self, search: Search, program: BodyProgram, totals: Sequence[RunningTotal]) -> None:
        self._search, self._turns = search, program.body.turns
        value_of = functools.cache(lambda call: program.value_of(program.body.calls[call]))
        self.gatherings = {x.node: x for x in gatherings(search, self._turns, totals, lambda x: bool(value_of(x)))}
        self.runs = {run: y for x in self.gatherings.values() for run in x.runs if (y := value_of(run.call))}

        self.single, self.kept = dict[fx.Node, Value](), set[fx.Node]()
        gone = {*self._turns.places, *(x for each in self.gatherings.values() for x in each.members)}
        for node, (_, call) in reversed(self._turns.places.items()):
            is_needed = any(x in self.kept or (x not in gone and x in search.live) for x in node.users)
            if is_needed and self.holder(node) and (value := value_of(call)):
                self.single[node] = value
            elif is_needed or (has_effect(node) and node not in search.trace.pure):
                self.kept.add(node)
        self.finals = tuple(dict.fromkeys(x for node, x in self.single.items() if self._is_final(node)))
        self.unbound = tuple(dict.fromkeys(x for node, x in self.single.items() if not self._is_final(node)))
        self.stacks = tuple(dict.fromkeys([*self.runs.values(), *self.unbound]))

    def holder(self, node: fx.Node) -> Holder | None:
        """Unless the node is only a view or a copy."""
        value = self._search.terms.computed.get(node)
        return next((x for x in value.term.producers if x.node is node), None) if value else None

    def keep_for(self, given: Sequence[fx.Node]) -> None:
        """Keeps the calls that the loop's inputs are computed by."""
        pending = [x for x in given if x in self._turns.places]
        for node in (x for x in pending if x not in self.kept and x not in self.single):
            self.kept.add(node)
            pending += [x for x in node.all_input_nodes if x in self._turns.places]

    def deliver(self, writer: Writer, node: fx.Node, results: Sequence[Written], reverse: bool) -> None:
        """With `reverse`, the stacks begin with the last turn."""
        if node in self.gatherings:
            return self._gather(writer, self.gatherings[node], results[len(self.finals) :], reverse)
        value, holder, turns = self.single[node], self.holder(node), self._turns.count
        if self._is_final(node):
            place = self.finals.index(value)
        else:
            turn, first = self._turns.places[node][0], len(self.finals) + len(self.stacks)
            place = first + turns * self.unbound.index(value) + (turns - 1 - turn if reverse else turn)
        assert holder is not None
        producers = self._search.terms.computed[node].term.producers

        def finish(result: Tensor) -> list[Tensor]:
            tensor = self._conformed(_reshaped(result, holder.meta.shape), node)
            tensor = tensor if self._is_final(node) else untracked_view(tensor)
            return [writer.standalone(tensor, result, holder, producers)]

        writer.replace(node, *writer.splice(finish, [results[place]], node, holder.meta.shape))

    def _is_final(self, node: fx.Node) -> bool:
        return self._turns.places[node][0] == self._turns.count - 1 and self.single[node].is_matrix

    def _gather(self, writer: Writer, gathering: Gathering, stacks: Sequence[Written], reverse: bool) -> None:
        parts: list[Any] = [*gathering.runs, *gathering.given]
        sources = [stacks[self.stacks.index(self.runs[run])] for run in gathering.runs]
        shapes = {run: self._search.trace.meta[self._turns.calls[run.call][0]].shape for run in gathering.runs}

        def finish(*tensors: Tensor) -> list[Tensor]:
            given = dict(zip(parts, tensors, strict=True))
            for run, shape in shapes.items():
                x = _reshaped(given[run], (self._turns.count, *shape))
                given[run] = x if gathering.is_total or run.descends == reverse else x.flip(0)
            tensor = self._conformed(gathering.result(given.__getitem__), gathering.node)
            # The model's is a tensor of its own, and no view.
            if not self._may_be_the_stack(gathering):
                return [tensor.clone()]
            return [tensor if tensor is tensors[0] else untracked_view(tensor)]

        lengths, given = [size for shape in shapes.values() for size in shape], map(writer.source, gathering.given)
        writer.replace(gathering.node, *writer.splice(finish, [*sources, *given], gathering.node, lengths))

    def _may_be_the_stack(self, gathering: Gathering) -> bool:
        """As `Writer.standalone` asks of other results, and if no other result is."""
        trace, node = self._search.trace, gathering.node
        joins = (x for x in self.gatherings.values() if x is not gathering and not x.is_total)
        shared = {*self.unbound, *(self.runs[run] for x in joins for run in x.runs)}
        returned = [x for x in trace.graph.output_node().all_input_nodes if trace.storages(x) & trace.storages(node)]
        is_plain = not self._search.schedule.writes[trace.meta[node].storage] and trace.hooks.isdisjoint(node.users)
        is_alone = shared.isdisjoint(map(self.runs.get, gathering.runs)) and len(returned) < 2
        return gathering.is_total or (is_alone and is_plain)

    def _conformed(self, tensor: Tensor, node: fx.Node) -> Tensor:
        meta = self._search.trace.meta[node]
        return layout.conform(tensor.detach() if self._is_tracked and not meta.requires_grad else tensor, meta)

    @functools.cached_property
    def _is_tracked(self) -> bool:
        return any(x.requires_grad for x in map(self._search.trace.tensor, self._turns.places) if x)


def _reshaped(tensor: Tensor, shape: Sequence[sizes.Size]) -> Tensor:
    return tensor if sizes.all_equal(tensor.shape, shape) else tensor.reshape(shape)
