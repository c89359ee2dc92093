"""A loop as a match."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from ...expression.noise import noise
from ...graph import sizes
from ...graph.effects import has_effect
from ...graph.naming import describe
from ...index import layout
from ...index.dropout import Noise, draw_seed
from ...index.terms import Holder
from ...match.protocol import Match
from ...match.search import Search
from ...match.writer import Writer, Written
from ...torch_private import untracked_view
from ..derivatives import differentiable
from ..fuse import fuse_maps
from ..ir import RowProgram, Value
from ..regions.ends import is_normal
from ..regions.match import arranged, summary_of
from ..regions.pattern import NetworkPattern, Region
from ..scan import STREAMS, Scan, show
from .gathering import Gathering, Run, gatherings
from .inputs import Separate, Slices, by_turn
from .program import BodyProgram, NoLoop
from .sums import after_sums, evaluate
from .totals import RunningTotal


class LoopMatch(Match):
    """It gives what the graph needs of any turn. Calls that its program cannot give stay, and read what it can."""

    pattern: NetworkPattern
    is_scan = True

    def __init__(
        self, pattern: NetworkPattern, search: Search, program: BodyProgram, totals: Sequence[RunningTotal]
    ) -> None:
        body, builder, trace = program.body, program.builder, search.trace
        self.pattern, self.device, self._search, self._program = pattern, builder.device, search, program
        self._turns, self._places = body.turns, body.turns.places
        self._value_of = functools.cache(lambda call: program.value_of(body.calls[call]))
        computed = [x for call in body.calls if program.computes(call) for x in body.series[call]]
        if any(not trace.hooks.isdisjoint(x.users) for x in self._places):
            raise NoLoop("a hook needs the whole gradient of one of its values")

        found = gatherings(search, self._turns, totals, lambda call: bool(self._value_of(call)))
        self._gatherings = {x.node: x for x in found}
        self._delivered, kept = self._needed()
        self._assemble()
        self.given = list(
            dict.fromkeys([*self._read_nodes(), *(x for y in self._gatherings.values() for x in y.given)])
        )
        self.replaced = [*self._delivered, *self._gatherings]
        pending = [x for x in self.given if x in self._places]
        for node in (x for x in pending if x not in kept and x not in self._delivered):
            kept.add(node)
            pending += [x for x in node.all_input_nodes if x in self._places]

        made = [x for x in computed if self._holder(x) and x not in kept]
        self.node, self.nodes = min(made, key=search.schedule.position.__getitem__), {*made, *self._gatherings}
        self.inner = self.claims = {search.terms.computed[x].term for x in self.nodes if x in search.terms.computed}
        self.hidden = {x for x in computed if x not in kept and x not in self._delivered}
        self.reads = {x.term for node in self.given if (x := search.terms.value(node))}
        self.noise = self._noise(kept)
        self._schedule([x for x in self._places if x not in kept])

    def _holder(self, node: fx.Node) -> Holder | None:
        """Unless the node is only a view or a copy."""
        value = self._search.terms.computed.get(node)
        return next((x for x in value.term.producers if x.node is node), None) if value else None

    def _needed(self) -> tuple[dict[fx.Node, None], set[fx.Node]]:
        """The nodes that it gives, and those that still run."""
        trace, delivered, kept = self._search.trace, dict[fx.Node, None](), set[fx.Node]()
        gone = {*self._places, *(x for each in self._gatherings.values() for x in each.members)}
        for node, (_, call) in reversed(self._places.items()):
            if any(x in kept or (x not in gone and x in self._search.live) for x in node.users):
                if self._holder(node) and self._value_of(call):
                    delivered[node] = None
                else:
                    kept.add(node)
            elif has_effect(node) and node not in trace.pure:
                kept.add(node)
        return delivered, kept

    def _assemble(self) -> None:
        """Makes the scan, and the code that follows it."""
        program, body, builder, count = self._program, self._program.body, self._program.builder, self._turns.count
        runs = [run for each in self._gatherings.values() for run in each.runs]
        single = [(turn, self._value_of(call)) for turn, call in map(self._places.__getitem__, self._delivered)]
        finals = tuple(dict.fromkeys(x for turn, x in single if turn == count - 1 and x.is_matrix))
        self._unbound = list(dict.fromkeys(x for turn, x in single if turn < count - 1 or not x.is_matrix))
        self._stacked = list(dict.fromkeys([*(self._value_of(run.call) for run in runs), *self._unbound]))
        if not (finals or self._stacked):
            raise NoLoop("the graph needs none of the results that it could give")

        whole = RowProgram(builder.precision, (*builder.reads, builder.rng), tuple(builder.instructions), ())
        self._sums = after_sums(whole, [x for x in self._stacked if not x.is_matrix])
        summands = (each.operands[0] for each in self._sums.find("sum"))
        stacks = tuple(dict.fromkeys([*(x for x in self._stacked if x.is_matrix), *summands]))
        nodes = {x: read.holder.node for x, read in builder.reads.items()}
        carries = tuple(program.carries.values())
        numbers = {x: body.numbers[node] for x, node in nodes.items() if node in body.numbers}
        changing = (x for x, node in nodes.items() if not body.is_steady(node) and x not in numbers)
        varying = tuple(x for x in changing if x not in dict(carries))
        zeroed = tuple(x for x, _ in carries if self._is_zeros(body.series[nodes[x]][0]))
        scan = Scan(whole, count, carries, varying, zeroed, tuple(numbers.items()), finals, stacks).pruned()

        read = [x for x in nodes if x in scan.body.inputs or (self._sums.outputs and x in self._sums.inputs)]
        self._series = {x: body.series[nodes[x]] for x in read if x not in numbers and x not in zeroed}
        self._by_turn = {x: by_turn(self._search, self._series[x], count) for x in read if x in varying}
        directions = [x.descends for x in (*self._by_turn.values(), *runs) if isinstance(x, Slices | Run)]
        reverse = directions[:1] == [True]
        self._numbers = {x: (*each, each[-1])[:count][:: -1 if reverse else 1] for x, each in numbers.items()}
        constants = tuple((x, self._numbers[x]) for x, _ in scan.constants)
        self._scan = replace(scan, body=fuse_maps(scan.body), constants=constants, reverse=reverse).pruned()
        self.region = self._region()

    def _is_zeros(self, node: fx.Node) -> bool:
        value, meta = self._search.terms.computed.get(node), self._search.trace.meta[node]
        is_intact = not (meta.requires_grad or self._search.schedule.writes[meta.storage])
        same_stretch = self._search.schedule.stretch[node] == self._search.schedule.stretch[self._turns.calls[0][0]]
        return bool(value and (value.term.op, value.term.detail) == ("const", "0.0") and is_intact and same_stretch)

    def _region(self) -> Region:
        trace, terms, scan = self._search.trace, self._search.terms, self._scan.renumbered()
        new = dict(zip(self._scan.body.inputs, scan.body.inputs, strict=True))
        series = {
            new[x]: nodes[:1] if x not in self._by_turn else nodes for x, nodes in self._series.items() if x in new
        }
        has_grad = self._turns.calls[0][0] not in trace.without_grad
        tracked = [x for x, nodes in series.items() if has_grad and any(trace.meta[y].requires_grad for y in nodes)]
        if any(
            len(self._series[x]) < scan.turns and new.get(x) in tracked for x in self._series.keys() - self._by_turn
        ):
            raise NoLoop("its last turn differs")  # and the calls that it lacks would pass zeros times anything
        normal = (x for x, nodes in series.items() if (y := terms.value(nodes[0])) and is_normal(y.term))
        requires_grad = frozenset(scan.forwards(differentiable, tracked))
        return Region(
            scan.body, tuple(self._program.builder.sizes), self.device, requires_grad, frozenset(normal), scan
        )

    def _read_nodes(self) -> list[fx.Node]:
        return [
            y
            for x, nodes in self._series.items()
            for y in (self._by_turn[x].nodes if x in self._by_turn else nodes[:1])
        ]

    def _place(self, turn: int) -> int:
        return self._turns.count - 1 - turn if self._scan.reverse else turn

    def _noise(self, kept: set[fx.Node]) -> list[Noise]:
        terms, found = {x.detail: x for x in self._search.terms.all if x.op == "noise"}, []
        for each in self._scan.body.find("rand"):
            view = self._program.builder.drawn[each.result]
            for turn, node in enumerate(self._program.body.series[view.term.detail]):
                if node in kept:
                    raise NoLoop(f"the noise of {describe(node)} would be drawn twice")
                stream = each.get("stream") + STREAMS * self._place(turn)
                found.append(Noise(replace(view, term=terms[node]), functools.partial(_draw, stream)))
        return found

    def _schedule(self, readers: Sequence[fx.Node]) -> None:
        """It runs between the same writes as each of the calls that it stands for."""
        trace, schedule = self._search.trace, self._search.schedule
        after, before = schedule.around(schedule.stretch[self.node], ())
        for node in readers:
            for storage in trace.storages(node.all_input_nodes):
                later = schedule.writes_after(storage, node)
                after += schedule.writes[storage][: len(schedule.writes[storage]) - len(later)][-1:]
                before += later[:1]
        self.after, self.before = [*after, *self.given], [*before, *self.replaced]

    @functools.cached_property
    def family(self) -> str:
        return self.pattern.family_of(self.region)

    @property
    def listing(self) -> str:
        return show(self._scan.renumbered())

    @property
    def summary(self) -> str:
        return f"a loop of {self._turns.count} turns, each of {summary_of(self.region)}"

    def slower(self) -> str | None:
        return self.pattern.slower(self.region)

    def rewrite(self, writer: Writer) -> Sequence[Written]:
        builder, scan = self._program.builder, self._scan

        def replacement(*tensors: Tensor) -> Sequence[Tensor]:
            inputs = self._inputs(dict(zip(self.given, tensors, strict=True)))
            inputs |= {builder.rng: draw_seed(self.device)} if builder.rng in scan.inputs else {}
            results = self.pattern.rewrite(self.region, [inputs[x] for x in scan.inputs])
            stacks = dict(zip(scan.stacks, results[len(scan.finals) :], strict=True))
            if self._sums.outputs:
                stacks |= evaluate(self._sums, self._before_sums(stacks, inputs), builder.sizes)
            single = (x for value in self._unbound for x in stacks[value].unbind())
            return [*results[: len(scan.finals)], *map(stacks.__getitem__, self._stacked), *single]

        lengths = [axis.size for x in self._series for axes in builder.reads[x].groups for axis in axes]
        return writer.splice(replacement, list(map(writer.source, self.given)), self.node, [*lengths, *builder.sizes])

    def _inputs(self, given: dict[fx.Node, Tensor]) -> dict[Value, Tensor]:
        reads, found = self._program.builder.reads, {}
        for x, series in self._series.items():
            each: Slices | Separate | None = self._by_turn.get(x)
            tensor = each.tensor([given[y] for y in each.nodes], self._scan.reverse) if each else given[series[0]]
            found[x] = arranged(tensor, x, reads[x])
        return found

    def _before_sums(self, stacks: dict[Value, Tensor], inputs: dict[Value, Tensor]) -> dict[Value, Tensor]:
        like = stacks[self._sums.inputs[0]]

        def tensor(x: Value) -> Tensor:
            if x in self._numbers:
                filled = torch.stack([like.new_full((), number, dtype=x.dtype) for number in self._numbers[x]])
                return filled.view(-1, *[1] * len(x.shape))
            return inputs[x] if x in self._by_turn else inputs[x][None]

        return {x: stacks[x] if x in stacks else tensor(x) for x in self._sums.inputs}

    def deliver(self, writer: Writer, node: fx.Node, results: Sequence[Written]) -> None:
        meta, finals, count = self._search.trace.meta[node], self._scan.finals, self._turns.count
        if node in self._gatherings:
            return self._deliver_gathering(writer, self._gatherings[node], results[len(finals) :])
        (turn, call), holder = self._places[node], self._holder(node)
        if turn == count - 1 and (value := self._value_of(call)) in finals:
            place = finals.index(value)
        else:
            place = len(finals) + len(self._stacked) + count * self._unbound.index(self._value_of(call))
            place += self._place(turn)
        assert holder is not None
        producers = self._search.terms.computed[node].term.producers

        def finish(result: Tensor) -> list[Tensor]:
            tensor = self._conformed(_reshaped(result, meta.shape), node)
            tensor = untracked_view(tensor) if place >= len(finals) else tensor
            return [writer.standalone(tensor, result, holder, producers)]

        writer.replace(node, *writer.splice(finish, [results[place]], node, meta.shape))

    def _deliver_gathering(self, writer: Writer, gathering: Gathering, stacks: Sequence[Written]) -> None:
        trace, node = self._search.trace, gathering.node
        parts: list[Any] = [*gathering.runs, *gathering.given]
        sources = [stacks[self._stacked.index(self._value_of(run.call))] for run in gathering.runs]
        shapes = {run: trace.meta[self._turns.calls[run.call][0]].shape for run in gathering.runs}

        def finish(*tensors: Tensor) -> list[Tensor]:
            given = dict(zip(parts, tensors, strict=True))
            for run, shape in shapes.items():
                x = _reshaped(given[run], (self._turns.count, *shape))
                given[run] = x if gathering.is_total or run.descends == self._scan.reverse else x.flip(0)
            tensor = self._conformed(gathering.result(given.__getitem__), node)
            # It is a tensor of its own, and no view.
            if not self._has_to_itself(gathering):
                return [tensor.clone()]
            return [tensor if tensor is tensors[0] else untracked_view(tensor)]

        lengths = [size for shape in shapes.values() for size in shape]
        writer.replace(node, *writer.splice(finish, [*sources, *map(writer.source, gathering.given)], node, lengths))

    def _has_to_itself(self, gathering: Gathering) -> bool:
        """Whether its result may be the stack itself."""
        if gathering.is_total:
            return True
        values, trace = {self._value_of(run.call) for run in gathering.runs}, self._search.trace
        joins = (x for x in self._gatherings.values() if x is not gathering and not x.is_total)
        shared = {*self._unbound, *(self._value_of(run.call) for x in joins for run in x.runs)}
        storage = trace.meta[gathering.node].storage
        returned = [x for x in trace.graph.output_node().all_input_nodes if storage in trace.storages(x)]
        is_plain = not self._search.schedule.writes[storage] and trace.hooks.isdisjoint(gathering.node.users)
        return values.isdisjoint(shared) and is_plain and len(returned) < 2

    def _conformed(self, tensor: Tensor, node: fx.Node) -> Tensor:
        meta = self._search.trace.meta[node]
        return layout.conform(tensor.detach() if self.region.requires_grad and not meta.requires_grad else tensor, meta)


def _reshaped(tensor: Tensor, shape: Sequence[sizes.Size]) -> Tensor:
    return tensor if sizes.all_equal(tensor.shape, shape) else tensor.reshape(shape)


def _draw(stream: int, seed: Tensor, shape: Sequence[int]) -> Tensor:
    return noise(seed, stream, *shape)
