"""Builds `index.html`: the files in `viewer/` and every graph of a dump, in one page that loads nothing else."""

import base64
import hashlib
import json
import re
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from filelock import FileLock

VERSION = 1  # of report.json
_STAGES = ("captured", "normalised", "rewritten")
_SCRIPTS = ("dom.js", "marks.js", "fold.js", "layout.js", "pane.js", "sidebar.js", "search.js", "stages.js", "main.js")


def write_index(folder: Path) -> None:
    """Replaces `folder/index.html` with a page of the graphs now in `folder`. Ranks may call this at the same time."""
    # The folder is listed under the lock too, or a slow rank could replace a page with an older one.
    with FileLock(folder / ".lock"):
        graphs = sorted(path.parent for path in folder.glob("[!.]*/report.json"))
        draft = folder / ".index.html"
        draft.write_bytes(_page(graphs).encode())
        draft.replace(folder / "index.html")


def _page(graphs: list[Path]) -> str:
    sources: dict[str, int] = {}  # recompiles and ranks repeat the same CUDA source, which is embedded once
    blocks = []
    for graph in graphs:
        try:
            report, body = _read(graph, sources)
            blocks += [_embed("entry", {"name": graph.name, "report": report}), _embed("body", body)]
        except (OSError, ValueError, KeyError, TypeError) as error:
            entry = {"name": graph.name, "error": f"{type(error).__name__}: {error}"}
            blocks += [_embed("entry", entry), _embed("body", None)]
    blocks += [_embed("cuda", source) for source in sources]

    style, script = _asset("style.css"), "\n".join(map(_asset, _SCRIPTS))
    policy = f"default-src 'none'; base-uri 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    return Template(_asset("page.html")).substitute(policy=policy, style=style, script=script, data="\n".join(blocks))


def _read(graph: Path, sources: dict[str, int]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The report, and the rest, which the page parses only when the graph is chosen. Numbers new `sources`."""

    def text(name: str) -> str:
        return (graph / name).read_text(encoding="utf-8", errors="replace")

    report = json.loads(text("report.json"))
    if report["version"] != VERSION:
        raise ValueError(f"report.json has version {report['version']!r}, and this page reads version {VERSION}")
    _, *programs = re.split(r"(?m)^# match (\d+)\n", text("programs.txt") if (graph / "programs.txt").exists() else "")
    return report, {
        "programs": dict(zip(programs[::2], map(str.strip, programs[1::2]), strict=True)),
        "nodes": json.loads(text("nodes.json")),
        "code": {stage: text(f"{stage}.py") for stage in _STAGES},
        "kernels": [sources.setdefault(text(name), len(sources)) for name in report["kernels"]],
    }


def _embed(kind: str, value: object) -> str:
    # With no "<", no text can end the element or open a comment. The rest is ASCII, lone surrogates included.
    data = json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return f'<script type="application/json" class="{kind}">{data}</script>'


def _asset(name: str) -> str:
    return (files("fusion_backend.debug.dump") / "viewer" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
