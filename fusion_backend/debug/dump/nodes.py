"""The three stages of a graph as plain data, from which the code, the DOT and the page are made."""

import linecache
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from ... import torch_private as private
from ...graph.naming import dotted, frames_of, module_of, op_name, source_of
from ...graph.trace import TensorMeta
from ...pipeline import Outcome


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


@dataclass(frozen=True)
class _Marks:
    matches: Mapping[fx.Node, int]
    misses: Mapping[fx.Node, list[int]]


def stages(outcome: Outcome) -> dict[str, list[Node]]:
    """A graph in which nothing is rewritten reaches Inductor as it was captured, and so is shown that way."""
    examples = {node: node.meta.get("example_value") for node in outcome.captured.nodes}
    if (found := outcome.findings) is None:
        return dict.fromkeys(
            ("captured", "normalised", "rewritten"), _nodes(outcome.captured, examples, _Marks({}, {}))
        )

    number, trace = {match: i for i, match in enumerate(found.matches)}, found.trace
    owners = found.owners([match for match, reason in found.matches.items() if reason]) | found.owners(found.applied)
    matches = {node: number[match] for node, match in owners.items()} | {match.node: i for match, i in number.items()}
    misses, captured_misses = defaultdict(list), defaultdict(list)
    for i, (node, _) in enumerate(found.misses):
        misses[node].append(i)
        captured_misses[trace.origins[node]].append(i)
    captured_matches = {trace.origins[node]: i for node, i in matches.items()}

    captured = _nodes(outcome.captured, examples, _Marks(captured_matches, captured_misses))
    rewritten = captured
    if new := outcome.rewritten:
        kept = ({node: each[old] for node, old in new.origins.items() if old in each} for each in (matches, misses))
        rewritten = _nodes(new.graph, new.meta, _Marks(*kept))  # type: ignore[arg-type]
    normalised = _nodes(trace.graph, trace.meta, _Marks(matches, misses))
    return {"captured": captured, "normalised": normalised, "rewritten": rewritten}


def _nodes(graph: fx.Graph, values: Mapping[fx.Node, Any], marks: _Marks) -> list[Node]:
    position = {node: i for i, node in enumerate(graph.nodes)}

    def described(node: fx.Node) -> Node:
        source = source_of(node) if frames_of(node) else ""
        file, _, number = source.rpartition(":")
        arguments = [*map(repr, node.args), *(f"{name}={value!r}" for name, value in node.kwargs.items())]
        return Node(
            node.name,
            _kind(node),
            _op(node),
            ", ".join(arguments),
            [position[x] for x in node.all_input_nodes],
            "" if node.op == "output" else ", ".join(filter(None, map(_value, private.tree_leaves(values[node])))),
            source,
            linecache.getline(file, int(number)).strip() if file else "",
            module_of(node),
            marks.matches.get(node),
            marks.misses.get(node, []),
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
    if node.op == "placeholder":
        return dotted(private.input_path(node)) or node.name
    if isinstance(node.target, private.OpOverload):
        return f"{node.target.namespace}.{op_name(node)}"
    return f"Tensor.{node.target}" if node.op == "call_method" else op_name(node)


def _value(x: Any) -> str:
    if isinstance(x, Tensor | TensorMeta):
        return f"{str(x.dtype).removeprefix('torch.')}[{', '.join(map(str, x.shape))}]"
    return str(x) if isinstance(x, torch.SymInt | torch.SymFloat | int | float) else ""
