"""A loop as a match."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, fx

from ...expression.noise import noise
from ...graph.naming import describe
from ...index.dropout import Noise
from ...match.protocol import Match
from ...match.search import Search
from ...match.writer import Writer, Written
from ..regions.match import summary_of
from ..regions.pattern import NetworkPattern
from ..scan import STREAMS, show
from .program import BodyProgram, NoLoop
from .results import Results
from .rolled import Rolled
from .totals import RunningTotal


class LoopMatch(Match):
    """Raises `NoLoop` if the program cannot stand for the turns."""

    pattern: NetworkPattern
    saves_much = True

    def __init__(
        self, pattern: NetworkPattern, search: Search, program: BodyProgram, totals: Sequence[RunningTotal]
    ) -> None:
        body, terms = program.body, search.terms
        self.pattern, self.device, self._search = pattern, program.builder.device, search
        if any(not search.trace.hooks.isdisjoint(node.users) for node in body.turns.places):
            raise NoLoop("a hook needs the whole gradient of one of its values")
        self._results = results = Results(search, program, totals)
        if not (results.finals or results.stacks):
            raise NoLoop("the graph needs none of the results that it could give")
        self._rolled = Rolled(search, program, results)
        self.region = self._rolled.region()

        self.given = list(
            dict.fromkeys([*self._rolled.given, *(x for y in results.gatherings.values() for x in y.given)])
        )
        self.reads = {value.term for node in self.given if (value := terms.value(node))}
        self.replaced = [*results.single, *results.gatherings]
        results.keep_for(self.given)
        computed = [
            x for call in body.calls if program.computes(call) for x in body.series[call] if x not in results.kept
        ]
        self.hidden = set(computed).difference(results.single)
        self.nodes = {*filter(results.holder, computed), *results.gatherings}
        self.node = min(self.nodes, key=search.schedule.position.__getitem__)
        self.inner = self.claims = {terms.computed[node].term for node in self.nodes if node in terms.computed}
        self.noise = self._noise(program)
        self._place([node for node in body.turns.places if node not in results.kept])

    def _noise(self, program: BodyProgram) -> list[Noise]:
        scan, found = self._rolled.scan, []
        terms = {term.detail: term for term in self._search.terms.all if term.op == "noise"}
        for each in scan.body.find("rand"):
            view = program.builder.drawn[each.result]
            for place, node in enumerate(program.body.series[view.term.detail][:: -1 if scan.reverse else 1]):
                if node in self._results.kept:
                    raise NoLoop(f"the noise of {describe(node)} would be drawn twice")
                draw = functools.partial(_draw, each.get("stream") + STREAMS * place)
                found.append(Noise(replace(view, term=terms[node]), draw))
        return found

    def _place(self, calls: Sequence[fx.Node]) -> None:
        """It runs between the same writes as each of the calls that it stands for."""
        trace, schedule = self._search.trace, self._search.schedule
        after, before = schedule.around(schedule.stretch[self.node], ())
        for node in calls:
            for storage in trace.storages(node.all_input_nodes):
                version = len(schedule.writes[storage]) - len(schedule.writes_after(storage, node))
                earlier, later = schedule.writes_around(storage, version)
                after += earlier
                before += later
        self.after, self.before = [*after, *self.given], [*before, *self.replaced]

    @functools.cached_property
    def family(self) -> str:
        return self.pattern.family_of(self.region)

    @property
    def listing(self) -> str:
        return show(self._rolled.scan.renumbered())

    @property
    def summary(self) -> str:
        return f"a loop of {self._rolled.scan.turns} turns, each of {summary_of(self.region)}"

    def slower(self) -> str | None:
        return self.pattern.slower(self.region)

    def rewrite(self, writer: Writer) -> Sequence[Written]:
        def replacement(*tensors: Tensor) -> Sequence[Tensor]:
            op = functools.partial(self.pattern.rewrite, self.region)
            return self._rolled.run(op, dict(zip(self.given, tensors, strict=True)))

        return writer.splice(replacement, list(map(writer.source, self.given)), self.node, self._rolled.lengths)

    def deliver(self, writer: Writer, node: fx.Node, results: Sequence[Written]) -> None:
        self._results.deliver(writer, node, results, self._rolled.scan.reverse)


def _draw(stream: int, seed: Tensor, shape: Sequence[int]) -> Tensor:
    return noise(seed, stream, *shape)
