"""Takes one of Dynamo's graphs through the passes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from ..options import Options
from ..report import Fusion, Miss
from ..runtime.support import why_no_kernels
from ..torch_private import is_functorch_wrapper, is_tensor_subclass, tree_leaves, uses_forward_ad
from . import sizes
from .choose import AnyPattern, AnySite, choose
from .distribute import distribute
from .effects import Schedule
from .expand import expand
from .functionalise import functionalise
from .lift import lift
from .match import Pattern
from .matcher import interrupted
from .network_site import NetworkSite
from .program import describe, source_of
from .rewrite import rewrite
from .tuning import measured_slower


@dataclass
class Outcome:
    graph: fx.Graph | None = None  # None if nothing was rewritten
    matches: list[Fusion] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    written_inputs: list[int] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # why the graph, or parts of it, were not searched


def example_tensors(module: fx.GraphModule) -> list[Tensor]:
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    return [value for value in values if isinstance(value, Tensor)]


def _why_untouchable(module: fx.GraphModule, inputs: Sequence[Any]) -> str:
    for value in (*inputs, *example_tensors(module)):
        if is_tensor_subclass(value):
            return f"the graph holds a {type(value).__name__}, and kernels need plain tensors"
    if uses_forward_ad(module.graph):
        return "the graph runs under forward-mode differentiation, which fused ops do not have"
    for node in module.graph.find_nodes(op="call_function", target=torch.autograd.grad):
        if node.kwargs.get("create_graph") or any(node.args[4:5]):
            return f"{describe(node)} has create_graph set, and fused ops have no second derivative"
    return ""


def _unsearched(module: fx.GraphModule) -> list[str]:
    """Says which parts of a graph no pattern is looked for in."""
    reasons = []
    for node in module.graph.nodes:
        value = node.meta.get("example_value")
        if any(isinstance(getattr(module, str(x.target), None), fx.GraphModule) for x in node.all_input_nodes):
            reasons.append(f"the body of {describe(node)} is a graph of its own")
        elif isinstance(value, Tensor) and is_functorch_wrapper(value):
            reasons.append(f"the code at {source_of(node)} runs under a torch.func transform")
        elif isinstance(value, Tensor) and not value.is_nested and None in map(sizes.example, value.shape):
            reasons.append(f"the code at {source_of(node)} has sizes that depend on data")
    return list(dict.fromkeys(reasons))


def transform(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    patterns: Sequence[AnyPattern],
    options: Options,
    explaining: bool = False,
) -> Outcome:
    """Leaves `module` as it is. `explaining` looks harder for misses, and does not rewrite."""
    if reason := _why_untouchable(module, inputs):
        return Outcome(skipped=[reason])

    def veto(site: AnySite) -> str:
        if reason := options.excludes(site.pattern.family):
            return reason
        if options.fuse == "always":
            return ""
        if reason := why_no_kernels(site.device, build=options.tune or not explaining):
            return reason
        if options.tune and isinstance(site, NetworkSite):
            return measured_slower(site, program, schedule, options.inductor) or ""
        return site.slower() or ""

    program = expand(module, inputs)
    functionalise(program)
    distribute(program)
    schedule = Schedule(program)
    choice = choose(patterns, program, schedule, options, veto)
    if explaining and (len(schedule.barriers) > 1 or any(schedule.writes.values())):
        trusting = lift(program, schedule, trusting=True)
        for pattern in (pattern for pattern in patterns if isinstance(pattern, Pattern)):
            found = interrupted(pattern, program, schedule, trusting, choice.explained)
            choice.misses |= {(pattern.family, node): miss for node, miss in found}

    sites = sorted(choice.sites, key=lambda site: schedule.position[site.node])
    applied = [site for site in sites if not choice.sites[site]]
    misses = sorted(choice.misses.items(), key=lambda item: schedule.position[item[0][1]])
    placeholders = program.graph.find_nodes(op="placeholder")
    return Outcome(
        rewrite(program, schedule, applied) if applied and not explaining else None,
        [Fusion(s.pattern.family, s.source, choice.sites[s], not choice.sites[s], s.summary) for s in sites],
        [miss for _, miss in misses],
        [i for i, node in enumerate(placeholders) if any(schedule.writes[s] for s in program.storages(node))],
        _unsearched(module) if explaining else [],
    )
