"""Races many tasks against Inductor's default mode. Processes compile side by side, and then take turns on the GPU."""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch

from fusion_backend import explain, pipeline
from fusion_backend.bench import measure
from fusion_backend.bench.processes import Processes
from fusion_backend.bench.race import checked_runners, progress
from fusion_backend.bench.task import PASSES, Runner, Task
from fusion_backend.report import Fusion

SLOWEST_RATIO = 0.97  # of a point that fuse="auto" takes
COLUMNS = list(product(("fp32", "bf16"), PASSES))
FIGURES_HEAD = ["Inductor, GPU µs", "Ours", "Ratio", "Inductor, peak MiB", "Ours"]

T = TypeVar("T", bound=Task)

_runners: dict[Task, list[Runner]] = {}  # in the process that prepared them


class Figures(NamedTuple):
    inductor_us: float
    fused_us: float
    inductor_bytes: int
    fused_bytes: int

    @property
    def ratio(self) -> float:
        return self.inductor_us / self.fused_us

    def cells(self, ratio_digits: int) -> list[str]:
        """Those under `FIGURES_HEAD`."""
        times = f"{self.inductor_us:.1f}", f"{self.fused_us:.1f}", f"{self.ratio:.{ratio_digits}f}"
        return [*times, mebibytes(self.inductor_bytes), mebibytes(self.fused_bytes)]


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.2f}"


def auto_matches(task: Task, family: str | None = None, device: str = "meta") -> list[Fusion]:
    """What `fuse="auto"` would do on a GPU, in one family or in all. Autocast has no effect on the meta device."""
    model, inputs = task.build(device)
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=task.precision == "bf16")
    with task.settings(), autocast, mock.patch.object(pipeline, "why_no_kernels", return_value=""):
        return [x for x in explain(model, *inputs).matches if family in (None, x.family)]


def _prepare(task: Task, fuse: str) -> None:
    contenders: dict[str, dict[str, Any]] = {
        "inductor": {"backend": "inductor", "dynamic": False},
        "fusion": {"backend": "fusion", "dynamic": False, "options": {"fuse": fuse}},
    }
    # Tasks share code objects, and past a limit Dynamo would run them eagerly.
    torch.compiler.config.recompile_limit = torch.compiler.config.accumulated_recompile_limit = sys.maxsize
    try:
        _runners[task] = list(checked_runners(task, contenders).values())
    finally:
        torch.cuda.empty_cache()


def _measure(task: Task) -> Figures:
    runners = _runners.pop(task)
    with task.settings():
        theirs, ours = map(measure.peak_memory, runners)
        figures = Figures(measure.gpu_time(runners[0])[0], measure.gpu_time(runners[1])[0], theirs, ours)
    for runner in runners:
        runner.zero_grad()
    torch.cuda.empty_cache()  # for the processes whose turn is next
    progress(f"{task}: {figures}")
    return figures


def sweep(tasks: Sequence[Task], fuse: str = "always") -> dict[Task, Figures]:
    """The figures in the order of the tasks, without those that raised or gave a wrong result."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with Processes(min(len(os.sched_getaffinity(0)), len(tasks))) as processes:
        ready = []
        for task, prepared in processes.side_by_side(partial(_prepare, fuse=fuse), tasks).items():
            if error := prepared.exception():
                progress(f"{task} failed: {''.join(traceback.format_exception(error))}")
            else:
                ready.append(task)
        processes.start_profilers(ready)
        return {task: processes.submit(_measure, task).result() for task in ready}


def resumed_sweep(tasks: Sequence[T], file: Path) -> dict[T, Figures]:
    """Like `sweep`, but measures only the tasks that the JSON file lacks, and adds them to it."""
    known = json.loads(file.read_text()) if file.exists() else {}
    if missing := [task for task in tasks if str(task) not in known]:
        known |= {str(task): x for task, x in sweep(missing).items()}
        file.write_text(json.dumps(known))
    return {task: Figures(*known[str(task)]) for task in tasks if str(task) in known}


def print_table(head: Sequence[str], lines: Iterable[Iterable[Any]]) -> None:
    for cells in chain([head, ["---"] * len(head)], lines):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _precision_and_pass(task: Task) -> str:
    return f"{task.precision} {task.run}"


def print_grid(
    figures: Mapping[T, Figures],
    fused: Collection[T],
    labels: Mapping[str, Callable[[T], Any]],
    column: Callable[[T], str] = _precision_and_pass,
) -> None:
    """Prints the ratios, in brackets where a point is not fused. Points with equal `labels` share a line."""
    columns, lines = dict.fromkeys(map(column, figures), ""), dict[tuple[Any, ...], dict[str, str]]()
    for point, x in figures.items():
        cells = lines.setdefault(tuple(label(point) for label in labels.values()), dict(columns))
        cells[column(point)] = f"{x.ratio:.2f}" if point in fused else f"({x.ratio:.2f})"
    print_table([*labels, *columns], ([*line, *cells.values()] for line, cells in lines.items()))


def race_grid(
    points: Sequence[T],
    labels: Mapping[str, Callable[[T], Any]],
    is_fused: Callable[[T], bool],
    column: Callable[[T], str] = _precision_and_pass,
) -> None:
    """A script's `main`."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("file", type=Path, help="JSON with the figures; only the points that it lacks are measured")
    figures = resumed_sweep(points, parser.parse_args().file)
    fused = set(filter(is_fused, figures))
    print_grid(figures, fused, labels, column)
    raise SystemExit(len(figures) < len(points) or any(figures[point].ratio < SLOWEST_RATIO for point in fused))
