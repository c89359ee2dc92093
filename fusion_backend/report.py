"""What `explain` found."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, fields


@dataclass(frozen=True)
class Fusion:
    """A valid match. `source` is the user's `file:line`, and `reason` says why it is not `applied`.

    A built-in pattern's has the GPU time that both passes are expected to take, fused and under Inductor.
    """

    family: str
    source: str
    reason: str
    applied: bool
    summary: str
    fused_us: float | None = None
    unfused_us: float | None = None
    ends: tuple[str, ...] = ()  # the calls that a network came up against, each with the reason

    @property
    def gain(self) -> float | None:
        """How many times as fast it is expected to be. Below 1, that is a loss."""
        return None if self.unfused_us is None or not self.fused_us else self.unfused_us / self.fused_us

    def __str__(self) -> str:
        verdict = "fused" if self.applied else f"not fused: {self.reason}"
        lines = [f"{self.family} at {self.source} ({self.summary})", verdict]
        if self.gain is not None:
            lines.append(
                f"expected gain {self.gain:.2f}: {self.fused_us:.1f} µs fused, {self.unfused_us:.1f} µs unfused"
            )
        return "\n".join([*lines, *(f"ends at {text}" for text in self.ends)])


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
    cure: str = ""  # if one is known

    def __str__(self) -> str:
        return f"at {self.source}\n{self.reason}" + f"\ncure: {self.cure}" * bool(self.cure)


@dataclass(frozen=True)
class Part:
    """The calls of one op from one line that were not fused, and the bytes that they move.

    `reason` says why. Where the calls differ in that, it has a line for each reason.
    """

    op: str
    source: str
    nodes: int
    traffic: int
    reason: str = ""

    @staticmethod
    def gathered(parts: Iterable[Part]) -> tuple[Part, ...]:
        """One for each op and line, largest first."""
        alike = defaultdict(list)
        for part in parts:
            alike[part.op, part.source].append(part)
        sums = (
            Part(*key, sum(x.nodes for x in xs), sum(x.traffic for x in xs), "\n".join(_reasons(xs)))
            for key, xs in alike.items()
        )
        return tuple(sorted(sums, key=lambda part: -part.traffic))


@dataclass(frozen=True)
class Coverage:
    """How much of the graphs was fused. Traffic is the bytes that eager's forward pass reads and writes."""

    nodes: int = 0
    fused_nodes: int = 0
    traffic: int = 0
    fused_traffic: int = 0
    left: tuple[Part, ...] = ()

    def __add__(self, other: Coverage) -> Coverage:
        return Coverage(
            self.nodes + other.nodes,
            self.fused_nodes + other.fused_nodes,
            self.traffic + other.traffic,
            self.fused_traffic + other.fused_traffic,
            Part.gathered(self.left + other.left),
        )

    def __str__(self) -> str:
        nodes = f"{self.fused_nodes} of {_count(self.nodes, 'node', 'nodes')} ({_share(self.fused_nodes, self.nodes)})"
        lines = [f"{nodes} and {_share(self.fused_traffic, self.traffic)} of the memory traffic are fused"]
        alike = defaultdict(list)  # the ops of one line that are left for the same reason
        for part in self.left:
            alike[part.source, part.reason].append(part)
        for parts in sorted(alike.values(), key=lambda parts: -sum(x.traffic for x in parts)):
            ops, calls = ", ".join(x.op for x in parts), _count(sum(x.nodes for x in parts), "call", "calls")
            share = _share(sum(x.traffic for x in parts), self.traffic)
            lines.append(f"left: {ops} at {parts[0].source} ({calls}), {share} of the traffic")
            lines += [f"  {reason}" for reason in _reasons(parts)]
        return "\n".join(lines)


@dataclass
class Report:
    graphs: int = 0
    matches: list[Fusion] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # for each graph or part that was not searched, the reason
    coverage: Coverage = Coverage()

    def __add__(self, other: Report) -> Report:
        return Report(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    def __str__(self) -> str:
        fused = sum(match.applied for match in self.matches)
        graphs, matches = _count(self.graphs, "graph", "graphs"), _count(len(self.matches), "match", "matches")
        head = f"{graphs}, {matches} ({fused} fused), {_count(len(self.misses), 'near miss', 'near misses')}"
        between = ["code that Dynamo runs outside its graphs is not counted"] * bool(self.graph_breaks)
        sections = [
            _section("Matches", self.matches),
            _section("Near misses", self.misses),
            _section("Graph breaks", self.graph_breaks),
            _section("Not searched", self.skipped),
            _section("Coverage", [self.coverage, *between] if self.coverage.nodes else []),
        ]
        return "\n\n".join([head, *filter(None, sections)])


def _reasons(parts: Iterable[Part]) -> list[str]:
    return list(dict.fromkeys(line for part in parts for line in part.reason.splitlines()))


def _count(number: int, one: str, several: str) -> str:
    return f"{number} {one if number == 1 else several}"


def _share(part: int, whole: int) -> str:
    """It is 0% only for nothing, and 100% only for all."""
    if part in (0, whole):
        return "100%" if part else "0%"
    return "under 1%" if 100 * part < whole else f"{min(part / whole, 0.99):.0%}"


def _section(title: str, items: Iterable[object]) -> str:
    lines = []
    for text, times in Counter(map(str, items)).items():
        first, *rest = text.splitlines()
        lines += [f"  {first}" + f", {times} times" * (times > 1), *(f"    {line}" for line in rest)]
    return "\n".join([f"{title}:", *lines]) if lines else ""
