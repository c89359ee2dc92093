"""What `explain` found."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Fusion:
    """A valid match. `source` is the user's `file:line`, and `reason` says why it is not `applied`."""

    family: str
    source: str
    reason: str
    applied: bool
    summary: str

    def __str__(self) -> str:
        verdict = "fused" if self.applied else f"not fused: {self.reason}"
        return f"{self.family} at {self.source} ({self.summary})\n{verdict}"


@dataclass(frozen=True)
class Miss:
    """Something close to a pattern that cannot be fused."""

    family: str
    source: str
    reason: str

    def __str__(self) -> str:
        return f"{self.family} at {self.source}\n{self.reason}"


@dataclass(frozen=True)
class GraphBreak:
    """A place where Dynamo ends a graph. No pattern is found across one."""

    source: str
    reason: str

    def __str__(self) -> str:
        return f"at {self.source}\n{self.reason}"


@dataclass
class Report:
    graphs: int = 0
    matches: list[Fusion] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # for each graph or part that was not searched, the reason

    def __str__(self) -> str:
        fused = sum(match.applied for match in self.matches)
        graphs, matches = _count(self.graphs, "graph", "graphs"), _count(len(self.matches), "match", "matches")
        head = f"{graphs}, {matches} ({fused} fused), {_count(len(self.misses), 'near miss', 'near misses')}"
        sections = [
            _section("Matches", self.matches),
            _section("Near misses", self.misses),
            _section("Graph breaks", self.graph_breaks),
            _section("Not searched", self.skipped),
        ]
        return "\n\n".join([head, *filter(None, sections)])


def _count(number: int, one: str, several: str) -> str:
    return f"{number} {one if number == 1 else several}"


def _section(title: str, items: Iterable[object]) -> str:
    lines = []
    for text, times in Counter(map(str, items)).items():
        first, *rest = text.splitlines()
        lines += [f"  {first}" + f", {times} times" * (times > 1), *(f"    {line}" for line in rest)]
    return "\n".join([f"{title}:", *lines]) if lines else ""
