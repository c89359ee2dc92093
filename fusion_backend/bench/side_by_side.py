"""Runs many rows of the benchmark in processes of their own, which compile side by side and take turns at timing."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from functools import partial
from typing import Any

import torch

from . import measure, race
from .processes import SPAWN, Processes
from .task import Runner, Task

# The slowest first. Those with CUDA graphs come last, and find their kernels in the cache.
_COMPILING_ORDER = ("max-autotune", "inductor", "fusion", "reduce-overhead", "fusion reduce-overhead")

_runners: dict[str, Runner] = {}  # in the process of one row


def _compile(task: Task, contender: str) -> None:
    torch.compiler.reset()
    with task.settings():
        Runner(task, *task.build("cuda"), **race.CONTENDERS[contender])()
    torch.cuda.empty_cache()


def _prepare(entries: Mapping[Task, Sequence[str]], task: Task) -> None:
    _runners.update(race.prepare(task, entries[task]))
    torch.cuda.empty_cache()


def _call_times(task: Task) -> dict[str, float]:
    with task.settings():
        call_us = measure.call_times(_runners)
    torch.cuda.empty_cache()
    return call_us


def _row(task: Task, call_us: Mapping[str, float]) -> race.Row:
    row = race.with_gpu_figures(task, _runners, call_us)
    torch.cuda.empty_cache()
    return row


def _fill_caches(entries: Mapping[Task, Sequence[str]], jobs: int) -> None:
    """Shares the work more evenly than whole rows do. An error comes up again when its row is prepared."""
    pairs = [(task, name) for name in _COMPILING_ORDER for task, names in entries.items() if name in names]
    with ProcessPoolExecutor(jobs, SPAWN) as pool:
        for done, _ in enumerate(as_completed(pool.submit(_compile, *pair) for pair in pairs), 1):
            race.progress(f"compiled {done} of {len(pairs)}")


def _wave(entries: Mapping[Task, Sequence[str]], errors: list[BaseException]) -> Iterator[race.Row]:
    def succeeded(future: Future[Any]) -> bool:
        if error := future.exception():
            errors.append(error)
        return not error

    with Processes(len(entries)) as processes:
        prepared = processes.side_by_side(partial(_prepare, entries), entries)
        ready = [task for task, future in prepared.items() if succeeded(future)]
        call_us = {task: x.result() for task in ready if succeeded(x := processes.submit(_call_times, task))}
        processes.start_profilers(call_us)
        for task, times in call_us.items():
            if succeeded(row := processes.submit(_row, task, times)):
                yield row.result()


def races(entries: Mapping[Task, Sequence[str]], jobs: int) -> Iterator[race.Row]:
    """Races each task's contenders. `jobs` rows are on the GPU at once. If one fails, the others finish first."""
    _fill_caches(entries, jobs)
    tasks, errors = list(entries), list[BaseException]()
    for start in range(0, len(tasks), jobs):
        yield from _wave({task: entries[task] for task in tasks[start : start + jobs]}, errors)
    if errors:
        raise errors[0]
