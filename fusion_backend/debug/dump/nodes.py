"""The three stages of a graph as plain data, from which the code, the DOT and the page are made."""

import functools
import linecache
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from ... import torch_private as private
from ...graph.naming import dotted, frames_of, module_of, op_name, source_of
from ...graph.trace import TensorMeta, Trace
from ...match.coverage import needed_nodes
from ...match.findings import Findings
from ...match.reasons import A_VIEW
from ...match.writer import Rewritten
from ...pipeline import Outcome

_Mark = TypeVar("_Mark")


@dataclass(frozen=True)
class Node:
    name: str
    kind: str  # "input", "parameter", "call" or "output"
    op: str
    arguments: str
    inputs: list[int]
    value: str
    source: str
    line: str
    module: str
    match: int | None  # among the report's matches
    misses: list[int]
    reason: str  # why a call is not fused
    dead: bool  # whether nothing needs a call's values
    origin: int | None  # the captured node that it comes from


@dataclass(frozen=True)
class _Marks:
    """What is known of the nodes of one stage."""

    origins: Mapping[fx.Node, fx.Node]
    reasons: Mapping[fx.Node, str]
    matches: Mapping[fx.Node, int] = field(default_factory=dict)
    misses: Mapping[fx.Node, list[int]] = field(default_factory=dict)
    dead: Set[fx.Node] = frozenset()


def with_stages(outcome: Outcome, names: Sequence[str] = ()) -> Iterator[tuple[Outcome, dict[str, list[Node]]]]:
    """The graph and then its checkpoints' bodies, whose inputs have the `names` that the graph knows them by."""
    inputs = outcome.captured.find_nodes(op="placeholder")
    known = {x: dotted(private.input_path(x)) for x in inputs} | dict(zip(inputs, names, strict=False))
    yield outcome, _stages(outcome, known)
    for node, body in outcome.bodies.items():
        assert outcome.findings is not None
        yield from with_stages(body, [known.get(x, "") for x in outcome.findings.trace.origins[node].args[1:]])


def _stages(outcome: Outcome, names: Mapping[fx.Node, str]) -> dict[str, list[Node]]:
    """A graph in which nothing is rewritten reaches Inductor as it was captured, and so is shown that way."""
    examples = {node: node.meta.get("example_value") for node in outcome.captured.nodes}
    nodes = functools.partial(_nodes, {node: i for i, node in enumerate(examples)}, names)
    if (found := outcome.findings) is None:
        captured = nodes(outcome.captured, examples, _Marks({x: x for x in examples}, outcome.reasons))
        return dict.fromkeys(("captured", "normalised", "rewritten"), captured)

    marks = _normalised_marks(found, outcome.reasons)
    captured = rewritten = nodes(outcome.captured, examples, _captured_marks(marks, outcome.captured))
    if new := outcome.rewritten:
        rewritten = nodes(new.graph, new.meta, _rewritten_marks(marks, new))
    normalised = nodes(found.trace.graph, found.trace.meta, marks)
    return {"captured": captured, "normalised": normalised, "rewritten": rewritten}


def _normalised_marks(found: Findings, reasons: Mapping[fx.Node, str]) -> _Marks:
    number = {match: i for i, match in enumerate(found.matches)}
    owners = found.owners([match for match, reason in found.matches.items() if reason]) | found.owners(found.applied)
    matches = {node: number[match] for node, match in owners.items()} | {match.node: i for match, i in number.items()}
    misses = defaultdict(list)
    for i, (node, _) in enumerate(found.misses):
        misses[node].append(i)
    return _Marks(found.trace.origins, reasons, matches, misses, _dead(found.trace) - matches.keys())


def _captured_marks(marks: _Marks, graph: fx.Graph) -> _Marks:
    """A captured call has what any of its ATen calls has, and is dead if they all are."""
    misses, reasons = defaultdict[fx.Node, list[int]](list), defaultdict[fx.Node, dict[str, None]](dict)
    for node, indices in marks.misses.items():
        misses[marks.origins[node]] += indices
    matches = {marks.origins[node]: i for node, i in marks.matches.items()}
    for node, reason in marks.reasons.items():
        reasons[marks.origins[node]][reason] = None
    alive = {origin for node, origin in marks.origins.items() if node not in marks.dead}
    return _Marks(
        {node: node for node in graph.nodes},
        {node: "\n".join([x for x in lines if x != A_VIEW] or lines) for node, lines in reasons.items()},
        matches,
        misses,
        {marks.origins[node] for node in marks.dead} - alive,
    )


def _rewritten_marks(marks: _Marks, new: Rewritten) -> _Marks:
    def kept(known: Mapping[fx.Node, _Mark]) -> dict[fx.Node, _Mark]:
        return {node: known[old] for node, old in new.origins.items() if old in known}

    dead = _dead(new) & new.copied
    matches = {node: i for node, i in kept(marks.matches).items() if node not in dead}
    reasons = {node: x for node, x in kept(marks.reasons).items() if node in new.copied}
    return _Marks(kept(marks.origins), reasons, matches, kept(marks.misses), dead)


def _dead(trace: Trace) -> set[fx.Node]:
    needed = needed_nodes(trace)
    return {node for node in trace.graph.nodes if node not in needed and trace.storages(node)}


def _nodes(
    captured: Mapping[fx.Node, int],
    names: Mapping[fx.Node, str],
    graph: fx.Graph,
    values: Mapping[fx.Node, Any],
    marks: _Marks,
) -> list[Node]:
    """`captured` has the positions of Dynamo's nodes, and `names` the user's names for its inputs."""
    position = {node: i for i, node in enumerate(graph.nodes)}

    def described(node: fx.Node) -> Node:
        source = source_of(node) if frames_of(node) else ""
        file, _, number = source.rpartition(":")
        arguments = [*map(repr, node.args), *(f"{name}={value!r}" for name, value in node.kwargs.items())]
        origin = marks.origins.get(node, node)
        return Node(
            node.name,
            _kind(node),
            names.get(origin) or node.name if node.op == "placeholder" else _op(node),
            ", ".join(arguments),
            [position[x] for x in node.all_input_nodes],
            "" if node.op == "output" else ", ".join(filter(None, map(_value, private.tree_leaves(values[node])))),
            source,
            linecache.getline(file, int(number)).strip() if file else "",
            module_of(node),
            marks.matches.get(node),
            marks.misses.get(node, []),
            marks.reasons.get(node, ""),
            node in marks.dead,
            captured.get(origin),
        )

    return list(map(described, graph.nodes))


def _kind(node: fx.Node) -> str:
    if node.op == "placeholder":
        held = isinstance(node.meta.get("example_value"), nn.Parameter) or private.is_in_module(
            private.input_path(node)
        )
        return "parameter" if held else "input"
    return {"get_attr": "parameter", "output": "output"}.get(node.op, "call")


def _op(node: fx.Node) -> str:
    if isinstance(node.target, private.OpOverload):
        return f"{node.target.namespace}.{op_name(node)}"
    return f"Tensor.{node.target}" if node.op == "call_method" else op_name(node)


def _value(x: Any) -> str:
    if isinstance(x, Tensor | TensorMeta):
        return f"{str(x.dtype).removeprefix('torch.')}[{', '.join(map(str, x.shape))}]"
    return str(x) if isinstance(x, torch.SymInt | torch.SymFloat | int | float) else ""
