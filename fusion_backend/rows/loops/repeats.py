"""Finds runs of calls that repeat, going by each call alone: its op, its shapes and its parameters."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy
from torch import fx

from ...graph import sizes
from ...graph.effects import is_barrier
from ...graph.sizes import FEWEST_TURNS
from ...graph.trace import ZEROS, TensorMeta, aten_name
from ...match.search import Search
from ...torch_private import is_state, tree_leaves
from .totals import RunningTotal

_MOST_USES = 16  # of one layer in a turn


class Repeat(NamedTuple):
    """Each of the `calls` is like the one that comes `period` later. The run may begin and end within a turn."""

    calls: Sequence[fx.Node]
    period: int


def repeats(search: Search, layers: set[fx.Node], totals: Sequence[RunningTotal]) -> list[Repeat]:
    """Those that have some of the `layers`, the longest first. They may overlap."""
    trace, live = search.trace, search.live
    # A sum that is kept up on the side starts otherwise than it goes on, and is no part of a turn.
    position = search.schedule.position
    spans = ((total, position[total.additions[0]], position[total.additions[-1]]) for total in totals)
    long = (total for total, a, b in spans if sum(a < position[x] < b for x in layers) >= FEWEST_TURNS - 1)
    aside = {node for total in long for node in total.additions}
    # Nor are the zeros that a cell starts from if it is given no state.
    zeros = [x for x in trace.graph.nodes if aten_name(x.target) in ZEROS]
    counts = Counter(kinds := [_kind(search, x) for x in zeros])
    aside.update(x for x, kind in zip(zeros, kinds, strict=True) if counts[kind] < FEWEST_TURNS)
    calls = (x for x in trace.graph.nodes if x.op == "call_function" and x in live and trace.storages(x))
    plain = (x for x in calls if x not in aside and not is_barrier(trace, x))
    stretches = (list(run) for _, run in groupby(plain, search.schedule.stretch.__getitem__))
    found = [x for run in stretches if len(layers.intersection(run)) >= FEWEST_TURNS for x in _in(search, run, layers)]
    return sorted(found, key=lambda repeat: (-len(repeat.calls), repeat.period))


def _in(search: Search, calls: Sequence[fx.Node], layers: set[fx.Node]) -> Iterator[Repeat]:
    numbers: dict[Hashable, int] = {}
    kinds = numpy.array([numbers.setdefault(_kind(search, node), len(numbers)) for node in calls])
    places = defaultdict[int, list[int]](list)
    for i in (i for i, node in enumerate(calls) if node in layers):
        places[kinds[i]].append(i)
    distances = Counter(
        b - a for each in places.values() for i, a in enumerate(each) for b in each[i + 1 :][:_MOST_USES]
    )
    for period in (period for period, count in distances.items() if count >= FEWEST_TURNS - 1):
        edges = numpy.flatnonzero(numpy.diff(kinds[:-period] == kinds[period:], prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2).tolist():
            if stop - start > (FEWEST_TURNS - 2) * period and not layers.isdisjoint(calls[start : start + period]):
                yield Repeat(calls[start : stop + period], period)


def _kind(search: Search, node: fx.Node) -> Hashable:
    """What a call has in common with the same call in other turns. Its numbers may differ, and so may the strides."""
    trace = search.trace

    def described(x: Any) -> Any:
        if isinstance(x, TensorMeta):
            return tuple(map(sizes.symbolic, x.shape)), x.dtype, x.device
        if not isinstance(x, fx.Node):
            return "number" if type(x) in (int, float) else str(x)
        if x.op != "call_function" and len(x.users) >= FEWEST_TURNS and is_state(x):
            return x
        return described(meta) if (meta := trace.tensor(x)) else None

    # Zeros for a gradient that the last turn does not get would be NaN behind an infinite derivative.
    value = search.terms.computed.get(node)
    is_idle = bool(value and node not in trace.without_grad and value.term.live and not value.term.differentiated)
    return node.target, is_idle, *node.kwargs, *map(described, tree_leaves((trace.meta[node], node.args, node.kwargs)))
