"""Finds the calls that gather a value from all turns of a loop: a `stack`, a `cat`, or a running total."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...expression.functions import all_arguments
from ...graph.trace import CATS, aten_name
from ...match.search import Search
from .totals import RunningTotal
from .turns import Turns

_JOINS = ("stack", *CATS)


class Run(NamedTuple):
    """One call's results from all turns."""

    call: int
    descends: bool = False  # whether the last turn's comes first


class Gathering(NamedTuple):
    """`node` joins or adds up the `parts`. Those that are no runs are numbers, or nodes from before the loop."""

    node: fx.Node
    parts: Sequence[Any]
    members: Sequence[fx.Node]  # the calls that read the parts

    @property
    def runs(self) -> list[Run]:
        return [x for x in self.parts if isinstance(x, Run)]

    @property
    def given(self) -> list[fx.Node]:
        return [x for x in self.parts if isinstance(x, fx.Node)]

    @property
    def is_total(self) -> bool:
        return aten_name(self.node.target) == "add"

    def result(self, tensor_of: Callable[[Any], Tensor]) -> Tensor:
        """`tensor_of` a run has the turns along its first dim. This is traced."""
        tensors = [tensor_of(x) if isinstance(x, Run | fx.Node) else x for x in self.parts]
        if self.is_total:
            terms = (y.sum(0) if isinstance(x, Run) else y for x, y in zip(self.parts, tensors, strict=True))
            return functools.reduce(operator.add, (x for x in terms if isinstance(x, Tensor) or x != 0))  # type: ignore[no-any-return]
        target: Any = self.node.target
        stacks, dim = aten_name(target) == "stack", all_arguments(target, self.node.args, self.node.kwargs)[1]

        def piece(part: Any, x: Tensor) -> Tensor:
            if not isinstance(part, Run):
                return x.unsqueeze(dim) if stacks else x
            place = dim % (x.dim() - (not stacks))
            x = x.movedim(0, place) if place else x
            return x if stacks else x.flatten(place, place + 1)

        first, *others = map(piece, self.parts, tensors)
        return torch.cat([first, *others], dim) if others else first


def gatherings(
    search: Search, turns: Turns, totals: Sequence[RunningTotal], is_computed: Callable[[int], bool]
) -> Iterator[Gathering]:
    """Those whose runs are all of calls that the loop computes."""
    trace, schedule, start = search.trace, search.schedule, turns.calls[0][0]
    firsts = {series[0]: i for i, series in enumerate(turns.calls) if len(series) == turns.count}

    def is_valid(found: Gathering) -> bool:
        nodes = [*found.given, *(x for run in found.runs for x in turns.calls[run.call])]
        return (
            all(is_computed(run.call) for run in found.runs)
            and all(schedule.position[x] < schedule.position[start] for x in found.given)
            and schedule.stretch[found.node] == schedule.stretch[start]
            and all(trace.tensor(x) and trace.meta[x].dtype == trace.meta[found.node].dtype for x in nodes)
            and not any(schedule.writes[trace.meta[x].storage] for x in nodes)
        )

    joins = dict.fromkeys(user for x in firsts for user in x.users if aten_name(user.target) in _JOINS)
    found = [*(_join(node, turns, firsts) for node in joins), *(_total(x, turns, firsts) for x in totals)]
    return (x for x in found if x and x.runs and is_valid(x))


def _join(node: fx.Node, turns: Turns, firsts: dict[fx.Node, int]) -> Gathering:
    parts: list[Any] = list(node.args[0])  # type: ignore[arg-type]
    for call in dict.fromkeys(firsts[x] for x in parts if x in firsts):
        series, at = list(turns.calls[call]), parts.index(turns.calls[call][0])
        if parts[at : at + turns.count] == series:
            parts[at : at + turns.count] = [Run(call)]
        elif (first := at + 1 - turns.count) >= 0 and parts[first : at + 1] == series[::-1]:
            parts[first : at + 1] = [Run(call, descends=True)]
    return Gathering(node, parts, [node])


def _total(total: RunningTotal, turns: Turns, firsts: dict[fx.Node, int]) -> Gathering | None:
    """The additions from the loop's first term to its last."""
    nodes = [x for x in total.terms if isinstance(x, fx.Node)]
    calls = [firsts[x] for x in nodes if x in firsts and set(turns.calls[firsts[x]]) <= set(nodes)]
    own = {x for call in calls for x in turns.calls[call]}
    places = [i for i, x in enumerate(total.terms) if x in own]
    if not places or len(places) != len(own):
        return None
    first, last = places[0], places[-1]
    earlier = [total.additions[first - 2]] if first > 1 else total.terms[:first]
    others = [x for x in total.terms[first:last] if x not in own]
    parts = [*earlier, *others, *map(Run, calls)]
    return Gathering(total.additions[last - 1], parts, total.additions[max(first - 1, 0) : last])
