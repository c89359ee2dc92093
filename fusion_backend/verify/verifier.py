"""Runs a graph as the model wrote it, and stops at each site to hold its replacement against its nodes."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..compiler.choose import AnySite
from ..compiler.findings import Findings
from ..compiler.network_site import NetworkSite
from ..compiler.pipeline import Outcome
from ..compiler.reader_site import ReaderSite
from .compare import Trial, disagreement
from .same_noise import with_noise


class VerificationError(RuntimeError):
    """A replacement disagrees with the nodes that it replaces."""


class Verifier:
    """Make it while the graph is being compiled. It keeps no fake tensors."""

    def __init__(self, outcome: Outcome) -> None:
        self._checked = _with_checks(outcome)
        self._written = set(outcome.findings.written_inputs if outcome.findings else ())
        self._passed = all(site.device.type == "meta" for site in outcome.applied)

    def before_first(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """`compiled`, with the check before each call until it has passed once."""

        def call(*inputs: Any) -> Any:
            if not self._passed:
                self._run(inputs)
                self._passed = True
            return compiled(*inputs)

        return call

    def _run(self, inputs: Sequence[Any]) -> None:
        """Leaves the inputs, the random state and the grad mode as they were."""
        memo: dict[int, Any] = {}  # inputs that share memory have copies that do

        def spare(position: int, x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            if isinstance(x, nn.Parameter) and position not in self._written:
                return x.detach().requires_grad_(x.requires_grad)
            spared = copy.deepcopy(x.detach(), memo).requires_grad_(x.requires_grad)
            return spared if x.is_leaf else spared.clone()

        devices = {x.device for x in inputs if isinstance(x, Tensor) and x.is_cuda}
        # A checkpoint around the model counts the tensors that are saved.
        unobserved = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
        errors: list[Exception] = []
        with torch.random.fork_rng(devices), torch.set_grad_enabled(torch.is_grad_enabled()), unobserved:
            self._checked(errors, *(spare(*each) for each in enumerate(inputs)))
        if errors:
            raise errors[0]


def _with_checks(outcome: Outcome) -> Callable[..., Any]:
    """A function that runs the unfused graph, with a check at each site.

    Its first argument is a list for the checks' errors. The graph has to run to its end, since a `with` block of the
    model's, such as autocast, is two nodes in it, and an exception between them would leave the block open.
    """
    graph, copies, found = fx.Graph(), dict[fx.Node, fx.Node](), outcome.findings
    errors = graph.placeholder("errors")
    graph.output(graph.graph_copy(found.program.graph if found else outcome.captured, copies))
    if found:
        for site in (site for site in found.applied if site.device.type != "meta"):
            inputs, check = _check_of(site, found)
            with graph.inserting_before(copies[max(site.replaced, key=found.schedule.position.__getitem__)]):
                graph.call_function(check, (errors, *(copies[node] for node in inputs)))
    for node, body in outcome.bodies.items():
        call = copies[node]
        call.target, call.args, call.kwargs = _with_checks(body), (errors, *call.args[1:]), {}
    for node in graph.nodes:
        node.meta = {}
    module = outcome.module

    def run(*inputs: Any) -> Any:
        interpreter = fx.Interpreter(module, graph=graph)
        interpreter.extra_traceback = False
        return interpreter.run(*inputs)

    return run


def _check_of(site: AnySite, findings: Findings) -> tuple[list[fx.Node], Callable[..., None]]:
    excerpt, program = findings.excerpt(site), findings.program
    tensors = [program.tensor(node) for node in excerpt.inputs]
    noise = site.noise if isinstance(site, NetworkSite | ReaderSite) else ()
    trial = Trial(
        with_noise(excerpt.original(), noise, site.device) if noise else excerpt.original(),
        excerpt.rewritten(),
        [node.name for node in excerpt.inputs],
        [node.name for node in excerpt.outputs],
        [bool(facts and facts.requires_grad) for facts in tensors],
        [excerpt.is_differentiated(node) for node in excerpt.outputs],
        excerpt.dtypes(),
        site.device,
    )
    place = f"{site.pattern.family} at {site.source} ({site.summary})"

    def check(errors: list[Exception], *inputs: Any) -> None:
        try:
            if not errors and (problem := disagreement(trial, inputs)):
                errors.append(VerificationError(f"{place} disagrees with the code that it replaces: {problem}"))
        except Exception as error:  # such as a kernel that does not build
            errors.append(error)

    return excerpt.inputs, check
