"""Benchmarks one task. Its variants are the baselines, eager PyTorch and Inductor's modes, and our own modes."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from . import measure
from .check import Checker
from .task import STEP, Runner, Task, default_device

BASELINES: dict[str, dict[str, Any]] = {
    "eager": {},
    "inductor": {"backend": "inductor"},
    "reduce-overhead": {"backend": "inductor", "mode": "reduce-overhead"},
    "max-autotune": {"backend": "inductor", "mode": "max-autotune"},
}
OURS: dict[str, dict[str, Any]] = {
    "fusion": {"backend": "fusion"},
    "fusion reduce-overhead": {"backend": "fusion", "mode": "reduce-overhead"},
}
VARIANTS = BASELINES | OURS
_TIMES = ("gpu_us", "call_us")
_WARM_UP_CALLS = 4  # CUDA graphs are recorded on the second call and replayed from the third


class WrongResult(RuntimeError):
    pass


@dataclass(frozen=True)
class Figures:
    gpu_us: float
    call_us: float
    launches: float
    peak_bytes: int | None  # None under CUDA graphs, whose pool hides it
    share_of_limit: float


def speedup(times: Mapping[str, float]) -> float:
    """The best baseline's time over our best."""
    return min(t for name, t in times.items() if name not in OURS) / min(t for name, t in times.items() if name in OURS)


@dataclass(frozen=True)
class Row:
    task: Task
    limit_us: float
    variants: dict[str, Figures]

    def speedup(self, figure: str) -> float:
        return speedup({name: getattr(figures, figure) for name, figures in self.variants.items()})

    @property
    def share_of_limit(self) -> float:
        """That of our best."""
        return max(figures.share_of_limit for name, figures in self.variants.items() if name in OURS)

    def as_json(self) -> dict[str, Any]:
        return {
            "workload": self.task.workload,
            "pass": self.task.run,
            "precision": self.task.precision,
            "limit_us": self.limit_us,
            "gpu_speedup": self.speedup("gpu_us"),
            "call_speedup": self.speedup("call_us"),
            "contenders": {name: asdict(figures) for name, figures in self.variants.items()},
        }

    def __str__(self) -> str:
        lines = [f"{self.task!s:<28}{'GPU µs':>10}{'call µs':>10}{'launches':>10}{'peak MiB':>10}{'of limit':>10}"]
        for name, x in self.variants.items():
            peak = "-" if x.peak_bytes is None else f"{x.peak_bytes / 2**20:.1f}"
            times = f"{x.gpu_us:>10.1f}{x.call_us:>10.1f}"
            lines.append(f"  {name:<26}{times}{x.launches:>10.0f}{peak:>10}{x.share_of_limit:>10.1%}")
        lines.append(f"  {'best peer / ours':<26}{self.speedup('gpu_us'):>9.2f}x{self.speedup('call_us'):>9.2f}x")
        return "\n".join(lines)


def ranking(rows: Sequence[Row]) -> str:
    """The rows, those farthest from the hardware's limit first, and the geometric means of their ratios."""
    lines: list[tuple[str, ...]] = [("best peer / ours", "GPU", "call", "of limit")]
    for row in sorted(rows, key=lambda row: row.share_of_limit):
        lines.append((str(row.task), *(f"{row.speedup(x):.2f}x" for x in _TIMES), f"{row.share_of_limit:.1%}"))
    means = (geometric_mean(row.speedup(x) for row in rows) for x in _TIMES)
    lines.append(("geometric mean", *(f"{mean:.2f}x" for mean in means), ""))
    width = max(len(name) for name, *_ in lines)
    return "\n".join(f"{name:<{width}}{''.join(f'{x:>10}' for x in cells)}".rstrip() for name, *cells in lines)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def prepare(task: Task, variants: Sequence[str]) -> dict[str, Runner]:
    torch.compiler.reset()
    return checked_runners(task, {name: VARIANTS.get(name, {}) for name in variants})


def checked_runners(task: Task, variants: Mapping[str, Mapping[str, Any]]) -> dict[str, Runner]:
    """Compiles the variants, each with its arguments for `torch.compile`, and checks their results."""
    model, inputs = task.build(default_device())
    with task.settings():
        checker, runners = Checker(task, model, inputs), {}
        for name, arguments in variants.items():
            progress(f"{task}: compiling and checking {name}")
            runner = runners[name] = task.runner(name, model, inputs, arguments)
            for _ in range(_WARM_UP_CALLS):
                runner()
            if problem := checker.disagreement(runner):
                raise WrongResult(f"{task}, {name}: {problem}")
            runner.zero_grad()  # live gradients would keep the next variant's CUDA graph from replaying
    return runners


def timed(task: Task, runners: Mapping[str, Runner]) -> Row:
    progress(f"{task}: timing")
    with task.settings():
        call_us = measure.call_times(runners)
    return with_gpu_figures(task, runners, call_us)


def peak_bytes(task: Task, variant: str, runner: Runner) -> int | None:
    if variant not in VARIANTS:  # another framework, with an allocator of its own
        return None
    has_graphs = "mode" in VARIANTS[variant] or (task.run == STEP and variant in OURS)
    return None if has_graphs else measure.peak_memory(runner)


def with_gpu_figures(task: Task, runners: Mapping[str, Runner], call_us: Mapping[str, float]) -> Row:
    """The second half of `timed`. It comes last since the profiler leaves every later launch slower."""
    first, figures = next(iter(runners.values())), {}
    with task.settings():
        limit_us = measure.hardware_limit(task, Runner(task, first.model, first.inputs))
        for name, runner in runners.items():
            gpu_us, launches = measure.gpu_time(runner)
            peak = peak_bytes(task, name, runner)
            figures[name] = Figures(gpu_us, call_us[name], launches, peak, limit_us / gpu_us)
    return Row(task, limit_us, figures)


def save(rows: Sequence[Row], file: Path) -> None:
    setup = {"device": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    file.write_text(json.dumps({**setup, "rows": [row.as_json() for row in rows]}, indent=2), "utf-8")
