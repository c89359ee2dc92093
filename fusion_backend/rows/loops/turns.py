"""Cuts a run of calls into turns, and says where each call gets its arguments from."""

from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from torch import fx

from ...graph.sizes import FEWEST_TURNS
from ...graph.trace import aten_name
from .repeats import Repeat

_LONGEST_TAIL = 8  # the calls that the last turn may lack
_LONGEST_DELAY = 4  # the turns that a value may be carried over
_TRIES = 3  # the places that are tried as a turn's start

# What one place in the code is in each turn. It is shorter if the last turn lacks that place.
Series = tuple[fx.Node, ...]


class Carried(NamedTuple):
    """A call's result from some turns ago. For as many turns, the `initial` values stand in."""

    call: int
    initial: Series


class Turns:
    """`calls[i]` is the series of a turn's i-th call."""

    def __init__(self, nodes: Sequence[fx.Node], period: int) -> None:
        self.calls: list[Series] = [tuple(nodes[i::period]) for i in range(period)]
        self.count = len(self.calls[0])
        self.places = {node: divmod(i, period) for i, node in enumerate(nodes)}  # each with its turn and its call

    def arguments(self, call: int) -> list[Series]:
        """The nodes among its arguments, in order."""
        return list(zip(*map(_arguments, self.calls[call]), strict=True))

    def source(self, series: Series) -> int | Carried | None:
        """A call of the same turn, one of an earlier turn, or None for what comes from outside.

        Raises a `ValueError` if that differs from turn to turn.
        """
        places = list(map(self.places.get, series))
        delay = next((i for i, place in enumerate(places) if place), None)
        if delay is None:
            return None
        _, call = self.places[series[delay]]
        if delay > _LONGEST_DELAY or series[delay:] != self.calls[call][: len(series) - delay]:
            raise ValueError("the turns differ")
        return Carried(call, series[:delay]) if delay else call

    def is_regular(self) -> bool:
        try:
            for series in (x for call in range(len(self.calls)) for x in self.arguments(call)):
                self.source(series)
        except ValueError:
            return False
        return self._has_harmless_tail()

    def _has_harmless_tail(self) -> bool:
        """Whether the calls that the last turn lacks, such as a sampler's noise, only add to what it has computed.

        It can then make them all the same: they pass zeros back, whatever their values.
        """
        computed = {i for i, series in enumerate(self.calls) if len(series) == self.count}
        tail, dependent = [i for i in range(len(self.calls)) if i not in computed], set(computed)
        for call in tail:
            sources = list(map(self.source, self.arguments(call)))
            if any(isinstance(x, Carried) or x in dependent for x in sources):
                if aten_name(self.calls[call][0].target) not in ("add", "sub"):
                    return False
                dependent.add(call)
        return True


def turns_of(repeat: Repeat, layers: Set[fx.Node]) -> Iterator[Turns]:
    """The likeliest ways to cut it: into most turns, and where the fewest values pass from one to the next."""
    calls, period = repeat
    crossing = _crossing(repeat)

    def stop(start: int) -> int:
        """With the last, partial turn if that lacks little."""
        rest = (len(calls) - start) % period
        lacking = calls[len(calls) - period : len(calls) - rest]
        return (
            len(calls) if rest and len(lacking) <= _LONGEST_TAIL and layers.isdisjoint(lacking) else len(calls) - rest
        )

    def merit(start: int) -> tuple[int, ...]:
        whole = (len(calls) - start) % period == 0
        return -((start - stop(start)) // period), -crossing[start], whole, -start

    for start in sorted(range(period), key=merit, reverse=True)[:_TRIES]:
        whole = len(calls) - (len(calls) - start) % period
        # The first turn may only look like the others.
        for first, last in dict.fromkeys((a, b) for a in (start, start + period) for b in (stop(start), whole)):
            if (turns := Turns(calls[first:last], period)).count >= FEWEST_TURNS and turns.is_regular():
                yield turns
                break


def _crossing(repeat: Repeat) -> list[int]:
    """For each call of a period, how many values would be carried if a turn started with it."""
    calls, period = repeat
    place = {node: i for i, node in enumerate(calls)}
    counts = [0] * period
    for i, node in enumerate(calls[period : 2 * period], period):
        last = max((place[user] for user in node.users if user in place), default=i)
        for cut in range(i + 1, min(last, i + period) + 1):
            counts[cut % period] += 1
    return counts


def _arguments(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)
    return found
