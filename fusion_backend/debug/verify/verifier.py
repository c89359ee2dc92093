"""Before a graph's first call, checks each replacement and then the whole graph."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from ...match.findings import Findings
from ...match.protocol import Match
from ...pipeline import Outcome
from .compare import Trial, disagreement
from .runnable import Runnable, copied
from .same_noise import with_noise
from .spares import Spares, aside, unchanged
from .whole_graph import WholeGraph


class VerificationError(RuntimeError):
    """A replacement or a compiled graph disagrees with the model's own code."""


class Verifier:
    """Make it while the graph is being compiled. It keeps no fake tensors."""

    def __init__(self, outcome: Outcome) -> None:
        self._checked, self._whole = Runnable.of(outcome, _with_checks), WholeGraph(outcome)
        self._passed = all(match.device.type == "meta" for match in outcome.applied)
        self._places = ", ".join(dict.fromkeys(f"{match.family} at {match.source}" for match in outcome.applied))

    def before_first(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """`compiled`, with the check before each call until it has passed once."""

        def call(*inputs: Any) -> Any:
            self.check(inputs, compiled)
            return compiled(*inputs)

        return call

    def check(self, inputs: Sequence[Any], compiled: Callable[..., Any] | None = None) -> None:
        """Does nothing once it has passed. Without a compiled graph, the rewritten one is checked as it stands."""
        if self._passed:
            return
        self._check_replacements(inputs)
        if problem := self._whole.disagreement(compiled, inputs):
            raise VerificationError(
                f"the whole graph disagrees with the model's code: {problem}. Each replacement agrees: {self._places}"
            )
        self._passed = True

    def _check_replacements(self, inputs: Sequence[Any]) -> None:
        tensors = [x for x in (*inputs, *self._checked.attributes().values()) if isinstance(x, Tensor)]
        spares = Spares(tensors, unchanged)
        with aside(list({x.device for x in tensors})):
            self._checked(*spares.of(inputs), spares=spares.by_id)


def _with_checks(outcome: Outcome) -> fx.Graph:
    """A copy of the unfused graph, with a check at each match."""
    found, copies = outcome.findings, dict[fx.Node, fx.Node]()
    if found is None:
        return copied(outcome.captured)
    graph = copied(found.trace.graph, copies)
    for match in (match for match in found.applied if match.device.type != "meta"):
        inputs, check = _check_of(match, found)
        with graph.inserting_before(copies[max(match.replaced, key=found.schedule.position.__getitem__)]):
            graph.call_function(check, tuple(copies[node] for node in inputs))
    return graph


def _check_of(match: Match, findings: Findings) -> tuple[list[fx.Node], Callable[..., None]]:
    excerpt, trace = findings.excerpt(match), findings.trace
    tensors = [trace.tensor(node) for node in excerpt.inputs]
    noise = match.noise
    trial = Trial(
        with_noise(excerpt.original(), noise, match.device) if noise else excerpt.original(),
        excerpt.rewritten(),
        [node.name for node in excerpt.inputs],
        [node.name for node in excerpt.outputs],
        [bool(meta and meta.requires_grad) for meta in tensors],
        [excerpt.is_differentiated(node) for node in excerpt.outputs],
        excerpt.dtypes(),
        match.device,
    )
    place = f"{match.family} at {match.source} ({match.summary})"

    def check(*inputs: Any) -> None:
        if problem := disagreement(trial, inputs):
            raise VerificationError(f"{place} disagrees with the code that it replaces: {problem}")

    return excerpt.inputs, check
