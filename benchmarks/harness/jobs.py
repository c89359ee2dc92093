"""What a worker process does for one row, under each method. `fusion_backend.bench.workers` explains the stages."""

import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fusion_backend.bench import benchmark, measure
from fusion_backend.bench.benchmark import OURS, VARIANTS
from fusion_backend.bench.task import Runner, Task, default_device
from fusion_backend.bench.workers import Stages, Turn

from .internals import explained, run_passes
from .results import Variants
from .suite import Suite

_REPEATS = 3


def peak(size: int | None) -> dict[str, float]:
    return {} if size is None else {"peak_mib": size / 2**20}


def verdict(suite: Suite, task: Task, always: bool = False) -> dict[str, Any]:
    """The fields of a result that say what `fuse="auto"` does."""
    matches, found = explained(task, suite.is_large).matches, dict[str, Any]()
    if always and suite.takes:
        found["taken"] = bool(matches) and suite.takes(task, matches)
        timed = [(x.fused_us or 0, x.unfused_us or 0) for x in explained(task, fuse="always").matches if x.gain]
        found["expected_ratio"] = round(sum(x for _, x in timed) / sum(x for x, _ in timed), 2) if timed else None
    if always and suite.mark:
        found["mark"] = suite.mark(task) or None
    if suite.counts_matches:
        valid, taken = Counter(x.family for x in matches), Counter(x.family for x in matches if x.applied)
        found["matches"] = ", ".join(f"{x} {taken[x]} of {valid[x]}" for x in sorted(valid)) or "no match"
    return found


def _runners(task: Task, variants: Sequence[str], options: dict[str, str]) -> dict[str, Runner]:
    """For a process that holds other rows too, so that Dynamo cannot be reset."""
    # Tasks share code objects, and past a limit Dynamo would run them eagerly.
    torch.compiler.config.recompile_limit = torch.compiler.config.accumulated_recompile_limit = sys.maxsize
    modes = {name: VARIANTS.get(name, {}) for name in variants}
    arguments = {
        name: mode and mode | {"dynamic": False} | ({"options": options} if name in OURS else {})
        for name, mode in modes.items()
    }
    return benchmark.checked_runners(task, arguments)


def gpu_time(task: Task, variants: Sequence[str], fuse: str) -> Stages[Variants]:
    runners = _runners(task, variants, {"fuse": fuse})
    torch.cuda.empty_cache()
    yield Turn.SIDE_BY_SIDE
    measure.start_profiler()
    yield Turn.ALONE
    with task.settings():
        found = {name: peak(benchmark.peak_bytes(task, name, runner)) for name, runner in runners.items()}
        for name, runner in runners.items():
            found[name]["gpu_us"], found[name]["launches"] = measure.gpu_time(runner)
            runner.zero_grad()
    torch.cuda.empty_cache()  # for the processes whose turn is next
    return found


def on_the_cpu(task: Task, variants: Sequence[str]) -> Stages[Variants]:
    """Checks every valid match on its op's PyTorch reference, and times the calls."""
    runners = _runners(task, variants, {"fuse": "always", "remainder": "eager"})
    yield Turn.ALONE
    with task.settings():
        return {name: {"call_us": us} for name, us in measure.call_times(runners).items()}


def passes(task: Task) -> Stages[Variants]:
    """The least time of a few runs of our passes."""
    times = []

    def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        for _ in range(_REPEATS):
            start = time.perf_counter()
            run_passes(module, examples)
            times.append(time.perf_counter() - start)
        return module.forward

    model, inputs = task.build("cpu")
    yield Turn.ALONE
    torch.compiler.reset()
    with task.settings():
        torch.compile(model, backend=backend, fullgraph=True)(*inputs)
    return {"fusion": {"seconds": min(times)}}


def cold_start(task: Task, variant: str, launcher: Path | None) -> Stages[float]:
    """The seconds of a first call, with caches that hold only the launcher. It needs a new process."""
    model, inputs = task.build(default_device())
    yield Turn.ALONE
    with tempfile.TemporaryDirectory() as folder, task.settings():
        os.environ |= dict.fromkeys(("FUSION_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), folder)
        if launcher:
            shutil.copy(launcher, folder)
        start = time.perf_counter()
        Runner(task, model, inputs, **VARIANTS[variant])()
        measure.synchronize()
        return time.perf_counter() - start
