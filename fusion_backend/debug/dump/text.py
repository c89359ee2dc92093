"""A graph as code to read, and as DOT."""

import json
from collections.abc import Sequence

from ...match.reasons import A_VIEW
from ...report import Report
from .nodes import Node


def as_code(nodes: Sequence[Node], report: Report) -> str:
    inputs = [f"    {x.name}: {x.value!r}," for x in nodes if x.kind in ("input", "parameter")]
    lines, place = ["def forward(", *inputs, "):"], ""
    for node in (x for x in nodes if x.kind in ("call", "output")):
        if node.source and place != (place := f"{node.source}: {node.line}"):
            lines.append(f"    # {_one_line(place)}")
        lines += [f"    # near miss: {_one_line(report.misses[i].reason)}" for i in node.misses]
        lines += [f"    # left: {_one_line(reason)}" for reason in node.reason.splitlines() if reason != A_VIEW]
        call = f"{node.name}{f': {node.value!r}' * bool(node.value)} = {node.op}({node.arguments})"
        match = "" if node.match is None else f"  # {_one_line(report.matches[node.match].family)}"
        note = "  # dead" if node.dead else match
        lines.append(f"    return {node.arguments}" if node.kind == "output" else f"    {call}{note}")
    return "\n".join([*lines, ""])


def as_dot(nodes: Sequence[Node], report: Report) -> str:
    families = sorted({match.family for match in report.matches})
    lines = ["digraph {", '  node [shape=box, colorscheme=set312, fontname="monospace"];']
    for i, node in enumerate(nodes):
        label = "\\n".join(_escaped(text) for text in (node.op, node.value, node.module) if text)
        look = ", style=dotted" if node.dead else "" if node.kind == "call" else ", shape=ellipse"
        if node.match is not None:
            match = report.matches[node.match]
            label += f"\\n{_escaped(match.family)}"
            look += (
                f', style="filled{",dashed" * (not match.applied)}", fillcolor={families.index(match.family) % 12 + 1}'
            )
        lines.append(f'  n{i} [label="{label}", tooltip="{_escaped(node.source)}"{look}];')
        lines += [f"  n{source} -> n{i};" for source in node.inputs]
    return "\n".join([*lines, "}", ""])


def _one_line(text: str) -> str:
    return "".join(x if x.isprintable() else json.dumps(x)[1:-1] for x in text)


def _escaped(text: str) -> str:
    """Graphviz reads backslash escapes and HTML entities in a quoted label."""
    return _one_line(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
