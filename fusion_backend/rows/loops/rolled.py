"""Rolls a body's program into a scan, and gives that its tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, fx

from ...graph import sizes
from ...index.dropout import draw_seed
from ...match.search import Search
from ..derivatives import differentiable
from ..fuse import fuse_maps
from ..ir import ROWS, RowProgram, Value
from ..regions.ends import is_normal
from ..regions.match import arranged
from ..regions.pattern import Region
from ..scan import Scan
from .gathering import Run
from .inputs import Separate, Slices, by_turn
from .program import BodyProgram, NoLoop
from .results import Results
from .sums import after_sums, evaluate


class Rolled:
    """A `scan` for the `results`, with the code on its sums. It reads the `given` nodes."""

    def __init__(self, search: Search, program: BodyProgram, results: Results) -> None:
        body, builder, turns = program.body, program.builder, program.body.turns.count
        self._search, self._builder, self._results, self._start = search, builder, results, body.turns.calls[0][0]
        nodes, carries = {x: read.holder.node for x, read in builder.reads.items()}, tuple(program.carries.values())
        numbers = {x: body.numbers[node] for x, node in nodes.items() if node in body.numbers}

        whole = RowProgram(builder.precision, (*builder.reads, builder.rng), tuple(builder.instructions), ())
        self._sums = after_sums(whole, [x for x in results.stacks if not x.is_matrix])
        # The scan writes out the numbers that follow the sums, such as discounts. A call for each would fill them.
        scalars = (
            x for x in self._sums.inputs if x in numbers and not x.shape and not sizes.equal(builder.sizes[0], 0)
        )
        self._written = {x: builder.cast(x, torch.float32, (ROWS, 1)) for x in scalars}
        whole = replace(whole, instructions=tuple(builder.instructions))
        summands = (each.operands[0] for each in self._sums.find("sum"))
        stacks = tuple(dict.fromkeys([*(x for x in results.stacks if x.is_matrix), *summands, *self._written.values()]))

        zeroed = tuple(x for x, _ in carries if self._is_zeros(body.series[nodes[x]][0]))
        changing = (x for x, node in nodes.items() if not body.is_steady(node))
        varying = tuple(x for x in changing if x not in numbers and x not in dict(carries))
        scan = Scan(whole, turns, carries, varying, zeroed, tuple(numbers.items()), results.finals, stacks).pruned()

        read = {*scan.inputs, *(self._sums.inputs if self._sums.outputs else ())}.difference(numbers, zeroed)
        self._series = {x: body.series[node] for x, node in nodes.items() if x in read}
        self._has_grad = self._start not in search.trace.without_grad
        self._by_turn = {x: by_turn(search, self._series[x], turns, self._start) for x in varying if x in read}
        stacked = (x for x, each in self._by_turn.items() if isinstance(each, Separate))
        if not all(search.trace.can_stack(x.dtype, self._start) for x in stacked):
            raise NoLoop("autocast would refuse to stack its inputs")
        sources = (self._by_turn[x].nodes if x in self._by_turn else each[:1] for x, each in self._series.items())
        self.given = [node for each in sources for node in each]

        # It runs in the direction in which it can read its first input without a copy.
        directed = (x for x in (*self._by_turn.values(), *results.runs) if isinstance(x, Slices | Run))
        reverse = next((x.descends for x in directed), False)
        self._numbers = {x: (*each, each[-1])[:turns][:: -1 if reverse else 1] for x, each in numbers.items()}
        constants = tuple((x, self._numbers[x]) for x, _ in scan.constants)
        self.scan = replace(scan, body=fuse_maps(scan.body), constants=constants, reverse=reverse).pruned()

    def region(self) -> Region:
        trace, terms, scan = self._search.trace, self._search.terms, self.scan.renumbered()
        new = dict(zip(self.scan.body.inputs, scan.body.inputs, strict=True))
        series = {x: each if x in self._by_turn else each[:1] for x, each in self._series.items() if x in new}
        tracked = [x for x, each in series.items() if any(trace.meta[node].requires_grad for node in each)]
        tracked *= self._has_grad
        # The calls that the last turn lacks would add zeros times anything to such a gradient.
        if any(len(self._series[x]) < scan.turns and x not in self._by_turn for x in tracked):
            raise NoLoop("its last turn differs")
        requires_grad = frozenset(scan.forwards(differentiable, map(new.__getitem__, tracked)))
        normal = frozenset(new[x] for x, each in series.items() if (y := terms.value(each[0])) and is_normal(y.term))
        return Region(scan.body, tuple(self._builder.sizes), self._builder.device, requires_grad, normal, scan)

    @property
    def lengths(self) -> list[int | torch.SymInt]:
        """The sizes that `run` uses."""
        reads = map(self._builder.reads.__getitem__, self._series)
        return [*(axis.size for read in reads for axes in read.groups for axis in axes), *self._builder.sizes]

    def run(self, op: Callable[[list[Tensor]], Sequence[Tensor]], given: Mapping[fx.Node, Tensor]) -> list[Tensor]:
        """Gives what `Results` expects, with an op that runs the scan. This is traced."""
        builder, scan, inputs = self._builder, self.scan, dict[Value, Tensor]()
        for x, series in self._series.items():
            each = self._by_turn.get(x)
            tensor = each.tensor([given[node] for node in each.nodes], scan.reverse) if each else given[series[0]]
            inputs[x] = arranged(tensor, x, builder.reads[x])
        inputs |= {builder.rng: draw_seed(builder.device)} if builder.rng in scan.inputs else {}
        found = op([inputs[x] for x in scan.inputs])
        stacks = dict(zip(scan.stacks, found[len(scan.finals) :], strict=True))
        if self._sums.outputs:
            stacks |= evaluate(self._sums, self._before_sums(stacks, inputs), builder.sizes)
        unbound = (tensor for x in self._results.unbound for tensor in stacks[x].unbind())
        return [*found[: len(scan.finals)], *map(stacks.__getitem__, self._results.stacks), *unbound]

    def _before_sums(self, stacks: Mapping[Value, Tensor], inputs: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
        like = stacks[self._sums.inputs[0]]

        def tensor(x: Value) -> Tensor:
            if x in self._written:
                return stacks[self._written[x]][:, 0, 0]
            if x in self._numbers:
                filled = torch.stack([like.new_full((), number, dtype=x.dtype) for number in self._numbers[x]])
                return filled.view(-1, *[1] * len(x.shape))
            return inputs[x] if x in self._by_turn else inputs[x][None]

        return {x: stacks[x] if x in stacks else tensor(x) for x in self._sums.inputs}

    def _is_zeros(self, node: fx.Node) -> bool:
        schedule, meta = self._search.schedule, self._search.trace.meta[node]
        is_intact = not schedule.writes[meta.storage] and schedule.stretch[node] == schedule.stretch[self._start]
        value = self._search.terms.computed.get(node)
        return bool(
            value and value.term.op == "const" and value.term.detail == "0.0" and is_intact and not meta.requires_grad
        )
