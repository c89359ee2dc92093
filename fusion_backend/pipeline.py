"""Takes one of Dynamo's graphs through the passes."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, fx, nn

from . import registry
from .finders import AnyPattern
from .graph.expand import expand
from .graph.floats import Fixed
from .graph.naming import describe
from .graph.spans import Unsearchable
from .graph.trace import Trace, examples
from .graph.uncompilable import why_eager, why_not_captured
from .match.checks import recomputed, violations, warn_unfused
from .match.coverage import count
from .match.findings import Findings
from .match.protect import keep_boundary, protect
from .match.protocol import Match
from .match.reasons import reasons_left
from .match.splice import splice
from .match.traffic import captured_traffic
from .match.unsearched import Unsearched, unsearched
from .match.writer import Rewritten
from .options import Options
from .report import Report
from .selection import select
from .torch_private import (
    base,
    guarded,
    inside_dual_level,
    is_tensor_subclass,
    memory_budget,
    saving_may_round,
    without_compiled_autograd,
)

log = logging.getLogger("fusion_backend")

_PRODUCTS_PER_MATCH = 4  # on average, for which it pays to give each tangent products of its own


@dataclass(frozen=True)
class Outcome:
    module: fx.GraphModule
    captured: fx.Graph
    report: Report
    findings: Findings | None = None  # None if the graph was not searched
    rewritten: Rewritten | None = None  # None if nothing was rewritten
    bodies: Mapping[fx.Node, Outcome] = field(default_factory=dict)  # of the checkpoints in the findings' trace
    # If it is reported: why each call that is left is so. They are the trace's, or without findings the captured ones.
    reasons: Mapping[fx.Node, str] = field(default_factory=dict)

    def with_bodies(self) -> list[Outcome]:
        return [self, *(each for body in self.bodies.values() for each in body.with_bodies())]

    @property
    def applied(self) -> list[Match]:
        return [match for each in self.with_bodies() if each.findings for match in each.findings.applied]

    @property
    def whole_report(self) -> Report:
        return sum((each.report for each in self.with_bodies()), Report())

    def install(self, rewritten: bool) -> None:
        """Gives the module and its bodies their rewritten graphs, or the captured ones back."""
        for each in self.with_bodies():
            if each.rewritten:
                each.module.graph = each.rewritten.graph if rewritten else each.captured


def example_tensors(module: fx.GraphModule) -> list[Tensor]:
    return [x for node in module.graph.nodes for x in examples(node)]


def _why_untouchable(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str:
    if reason := why_not_captured(module.graph) or why_eager(module.graph):
        return reason
    for value in (*inputs, *example_tensors(module)):
        if is_tensor_subclass(value):
            return f"the graph holds a {type(value).__name__}, and kernels need plain tensors"
    trains = any(base(x).grad_fn for x in example_tensors(module))  # a view that was written to may refuse to tell
    if trains and memory_budget(module.graph) < 1:
        return "under an activation memory budget, the backward pass may repeat any call, on other values"
    if trains and options.fuse == "auto" and guarded(saving_may_round):
        return "saved-tensor hooks may round the values from which a fused backward pass repeats the forward pass"
    if inside_dual_level():
        return "the graph runs under forward-mode differentiation, which fused ops do not have"
    return ""


def _not_searched(module: fx.GraphModule, graphs: int, reason: str, reporting: bool) -> Outcome:
    traffic = captured_traffic(module.graph) if reporting else {}
    reasons = dict.fromkeys(traffic, str(Unsearched(reason)))
    report = Report(graphs, skipped=[reason], coverage=count(traffic, (), reasons))
    return Outcome(module, module.graph, report, reasons=reasons)


def _ruled_out(patterns: Sequence[AnyPattern], options: Options) -> list[str]:
    """Why installed patterns were not looked for."""
    reasons = (options.excludes(x.family) for x in registry.patterns() if all(x is not y for y in patterns))
    return list(dict.fromkeys(filter(None, reasons)))


@without_compiled_autograd()
def transform(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    patterns: Sequence[AnyPattern],
    options: Options,
    fixed: Fixed = (),
    explaining: bool = False,
    outer: Trace | None = None,
) -> Outcome:
    """Leaves `module` as it is. `explaining` builds nothing.

    A rewritten graph holds only while the `fixed` floats keep their values.
    """
    graphs, reporting = int(outer is None), explaining or is_reported(options)
    if reason := _why_untouchable(module, inputs, options):
        return _not_searched(module, graphs, reason, reporting)
    for unrolls in (True, False):
        try:
            trace = expand(module, inputs, outer, fixed, unrolls)
        except Unsearchable as error:
            return _not_searched(module, graphs, str(error), reporting)
        found = select(trace, patterns, options, reporting, build=options.tune or not explaining)
        if not _unrolls_in_vain(found):
            break
    sealed = options.backward_follows or outer is not None  # a checkpoint's backward pass starts from its inputs again
    found, rewritten = _rewritten(found, sealed) if found.applied else (found, None)
    report = Report(graphs, misses=[miss for _, miss in found.misses])
    reasons: Mapping[fx.Node, str] = {}
    if reporting:
        parts = unsearched(module.graph, trace.unflattened)
        reasons = reasons_left(found, parts, registry.patterns(), _ruled_out(patterns, options))
        report.skipped = list(dict.fromkeys(part.sentence for part in parts.values()))
        report.coverage = found.coverage(reasons)
    report.matches = found.fusions(reasons if reporting else None)
    bodies: dict[fx.Node, Outcome] = {}
    for node, values in found.trace.checkpoints.items():
        body = getattr(module, str(node.all_input_nodes[0].target))
        if any(_repeats(values, found.trace.checkpoints[earlier]) for earlier in bodies):
            reason = f"{describe(node)} runs the layers of an earlier checkpoint on the same values"
            bodies[node] = _not_searched(body, 0, reason, reporting)
            continue
        with found.trace.modes_at(node):
            inner = bodies[node] = transform(body, values, patterns, options, fixed, explaining, found.trace)
        if inner.findings and inner.rewritten:
            handed_on = [x.args[1] for x in node.users if not found.trace.checkpoints.keys().isdisjoint(x.users)]
            keep_boundary(inner.findings.trace, inner.rewritten, handed_on)  # type: ignore[arg-type]
    return Outcome(module, module.graph, report, found, rewritten, bodies, reasons)


def _unrolls_in_vain(found: Findings) -> bool:
    """Whether tangents would have launches of their own, where the model has one product for all of them."""
    if not found.trace.unrolled:
        return False
    products = (x for x in found.terms.all if x.matrix_product and x.op == "sum" and x.live)
    owners = found.owners(found.applied)
    matches = [owners.get(term.node) for term in products if term.node in found.trace.unrolled]
    return None in matches or len(matches) < _PRODUCTS_PER_MATCH * len(set(matches))


def _repeats(inputs: Sequence[Any], earlier: Sequence[Any]) -> bool:
    """Whether two checkpoints may make equal fused calls. AOTAutograd merges those, and then cannot partition them."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    new = [x for x in tensors if all(x is not y for y in earlier)]
    shares_parameter = any(isinstance(x, nn.Parameter) and any(x is y for y in earlier) for x in tensors)
    return not new or (shares_parameter and all(isinstance(x, nn.Parameter) for x in new))


def _rewritten(found: Findings, sealed: bool) -> tuple[Findings, Rewritten | None]:
    """The rewritten graph. If that cannot be used, the findings say why."""
    new = splice(found.trace, found.schedule, found.applied)
    hazards = protect(found.trace, found.schedule, new, sealed)
    if violation := next(violations(found.terms, new, hazards), None):
        reason = f"the rewritten graph fails a check: {violation}"
        warn_unfused(reason)
        return found.vetoed(reason), None
    return replace(found, recomputed=recomputed(new)), new


def is_reported(options: Options) -> bool:
    """Whether somebody reads the reports on compiled graphs."""
    return options.dump is not None or log.isEnabledFor(logging.INFO)
