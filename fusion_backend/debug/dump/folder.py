"""Writes the folder of one graph. docs/debugging.md has the format."""

import contextlib
import dataclasses
import datetime
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch.distributed

from ... import torch_private as private
from ...graph.naming import frames_of
from ...kernel_calls import KernelCalls
from ...pipeline import Outcome
from ...report import GraphBreak
from ...runtime.cache import digest
from ...runtime.nvrtc import Kernel, whole_source
from ...runtime.ops import watching
from .nodes import Node, with_stages
from .page import VERSION, write_index
from .text import as_code, as_dot


@contextlib.contextmanager
def dumping(root: Path, outcome: Outcome, ending: Sequence[GraphBreak]) -> Iterator[None]:
    """Dumps the graph, with the kernels that are traced meanwhile. It does so even if the compilation fails.

    `ending` has the break that ends the graph, if one does.
    """
    graphs, calls, restarts = list(with_stages(outcome)), KernelCalls(), False
    try:
        with watching(calls.add), private.tracing_anew():
            yield
    except private.RestartAnalysis:  # Dynamo drops this graph, and captures it again with some numbers fixed
        restarts = True
        raise
    finally:
        if not restarts:
            for each, its_stages in graphs:
                kernels, breaks = (calls.kernels(), ending) if each is outcome else ([], [])
                _write_graph(root, each, its_stages, kernels, breaks)
            write_index(root)


def _write_graph(
    root: Path,
    outcome: Outcome,
    graphs: Mapping[str, list[Node]],
    kernels: Iterable[Kernel],
    breaks: Sequence[GraphBreak],
) -> None:
    function = next((frames[0][2] for frames in map(frames_of, outcome.captured.nodes) if frames), "graph")
    folder, report = _new_folder(root, function), dataclasses.asdict(outcome.report)
    for stage, nodes in graphs.items():
        _write(folder / f"{stage}.py", as_code(nodes, outcome.report))
        _write(folder / f"{stage}.dot", as_dot(nodes, outcome.report))
    matches = outcome.findings.matches if outcome.findings else ()
    if listings := [f"# match {i}\n{match.listing}\n" for i, match in enumerate(matches) if match.listing]:
        _write(folder / "programs.txt", "\n".join(listings))
    _write(folder / "nodes.json", json.dumps(graphs, default=vars))
    sources = ((Path(kernel.source).stem, whole_source(kernel)) for kernel in kernels)
    files = {f"kernels/{name}-{digest([source])[:8]}.cu": source for name, source in sources}
    for name, source in files.items():
        _write(folder / name, source)
    summary = {
        "version": VERSION,
        "function": function,
        "compile_id": private.compile_id(),
        "rank": _rank(),
        "process": os.getpid(),
        "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        **{key: report[key] for key in ("matches", "misses", "skipped", "coverage")},
        "graph_breaks": list(map(dataclasses.asdict, breaks)),
        "kernels": list(files),
    }
    _write(folder / "report.json", json.dumps(summary, indent=2))  # last, since it makes the page list the folder


def _new_folder(root: Path, function: str) -> Path:
    """`mkdir` decides between processes that want the same name."""
    root.mkdir(parents=True, exist_ok=True)
    name = re.sub(r"\W", "_", function, flags=re.ASCII)[:40]
    taken = [int(found[1]) for path in root.iterdir() if (found := re.match(r"(\d{4,})-", path.name))]
    for number in itertools.count(max(taken, default=-1) + 1):
        with contextlib.suppress(FileExistsError):
            (folder := root / f"{number:04}-{name}").mkdir()
            break
    return folder


def _rank() -> int | None:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if distributed else None


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, "utf-8", "backslashreplace")
