"""Benchmarks many tasks, each in a process of its own. They compile side by side and take turns at timing."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch

from . import benchmark, measure
from .benchmark import Row
from .task import Runner, Task, default_device
from .workers import Job, Stages, Turn, in_one_stage, run_jobs

# The slowest first. Those with CUDA graphs come last, and find their kernels in the cache.
_COMPILING_ORDER = ("max-autotune", "inductor", "fusion", "reduce-overhead", "fusion reduce-overhead")


def _compile(task: Task, variant: str) -> None:
    benchmark.progress(f"{task}: compiling {variant}")
    torch.compiler.reset()
    with task.settings():
        Runner(task, *task.build(default_device()), **benchmark.VARIANTS[variant])()
    torch.cuda.empty_cache()


def _fill_caches(variants: Mapping[Task, Sequence[str]], workers: int, limit: float | None) -> dict[Task, Exception]:
    """Shares the work more evenly than whole rows do, where they have several compilations. Gives the failures."""
    several = {task: names for task, names in variants.items() if len({*names} & {*_COMPILING_ORDER}) > 1}
    pairs = [(task, name) for name in _COMPILING_ORDER for task, names in several.items() if name in names]
    jobs: dict[tuple[Task, str], Job[None]] = {pair: partial(in_one_stage, _compile, *pair) for pair in pairs}
    failures = {}
    for (task, name), error in run_jobs(jobs, workers, time_limit=limit):
        if error:
            error.add_note(f"while compiling {name}")
            failures[task] = error
    return failures


def stages(task: Task, variants: Sequence[str]) -> Stages[Row]:
    runners = benchmark.prepare(task, variants)
    torch.cuda.empty_cache()
    yield Turn.ALONE
    with task.settings():
        call_us = measure.call_times(runners)
    torch.cuda.empty_cache()
    yield Turn.SIDE_BY_SIDE
    measure.start_profiler()
    yield Turn.ALONE
    row = benchmark.with_gpu_figures(task, runners, call_us)
    torch.cuda.empty_cache()
    return row


def outcomes(
    variants: Mapping[Task, Sequence[str]], workers: int, time_limit: float | None = None
) -> Iterator[tuple[Task, Row | Exception]]:
    """Each task's row, or why it has none. `workers` rows are on the GPU at once."""
    failures = _fill_caches(variants, workers, time_limit)
    yield from failures.items()
    jobs = {task: partial(stages, task, names) for task, names in variants.items() if task not in failures}
    yield from run_jobs(jobs, workers, time_limit=time_limit)


def rows(variants: Mapping[Task, Sequence[str]], workers: int) -> Iterator[Row]:
    """If a task fails, the others finish first."""
    errors = []
    for _, outcome in outcomes(variants, workers):
        if isinstance(outcome, Exception):
            errors.append(outcome)
        else:
            yield outcome
    if errors:
        raise errors[0]
