"""Finds sums that are kept up over a loop, such as its loss."""

from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import fx

from ...match.search import Search

_FEWEST_TERMS = 4


class RunningTotal(NamedTuple):
    """Each of the `additions` but the last is only read by the next. The first adds the first two `terms`."""

    additions: Sequence[fx.Node]
    terms: Sequence[Any]  # nodes and numbers


def running_totals(search: Search, layers: Set[fx.Node]) -> Iterator[RunningTotal]:
    """Those that lead to none of the `layers`."""
    leading: set[fx.Node] = set()
    for node in reversed(search.trace.graph.nodes):
        if node in layers or not leading.isdisjoint(node.users):
            leading.add(node)

    def is_addition(x: Any) -> bool:
        is_plain = isinstance(x, fx.Node) and x.target is torch.ops.aten.add.Tensor and not x.kwargs
        return is_plain and x not in leading and x.args[0] is not x.args[1]

    totals: dict[fx.Node, tuple[list[fx.Node], list[Any]]] = {}  # by their last additions so far
    for node in filter(is_addition, search.trace.graph.nodes):
        stretch = search.schedule.stretch
        earlier = (x for x in node.all_input_nodes if x in totals and len(x.users) == 1 and stretch[x] == stretch[node])
        last = max(earlier, key=lambda x: len(totals[x][0]), default=None)
        additions, terms = totals[node] = totals.pop(last) if last else ([], [])
        additions.append(node)
        terms += [x for x in node.args if x is not last]
    return (RunningTotal(*total) for total in totals.values() if len(total[1]) >= _FEWEST_TERMS)
