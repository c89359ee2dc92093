"""Hands rows to worker processes, in the way that each suite's method needs."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
from suites import SUITES

from fusion_backend.bench import side_by_side
from fusion_backend.bench.benchmark import Row
from fusion_backend.bench.task import Task, default_device
from fusion_backend.bench.workers import Job, in_one_stage, run_jobs
from fusion_backend.runtime.launcher import build_launcher

from . import jobs
from .results import Variants
from .suite import Method, Suite

K = TypeVar("K")
T = TypeVar("T")

_SHARE = 8  # of rows that one process holds at once, where they can share it


class Entry(NamedTuple):
    suite_name: str
    task: Task

    @property
    def suite(self) -> Suite:
        return SUITES[self.suite_name]


Plan = Mapping[Entry, Sequence[str]]  # each row's variants
Outcomes = Iterator[tuple[Entry, Variants | Exception]]


def _verdict(entry: Entry, always: bool) -> dict[str, Any]:
    return jobs.verdict(entry.suite, entry.task, always)


def _variants(row: Row) -> Variants:
    found = {name: asdict(figures) for name, figures in row.variants.items()}
    return {name: jobs.peak(figures.pop("peak_bytes")) | figures for name, figures in found.items()}


@dataclass(frozen=True)
class Pool:
    workers: int
    time_limit: float
    always: bool  # whether a sweep fuses every match, so that the estimate can be set against the times

    def verdicts(self, entries: Sequence[Entry]) -> dict[Entry, dict[str, Any] | Exception]:
        """What `fuse="auto"` does with the rows of the suites that ask."""
        asked = [x for x in entries if (self.always and x.suite.takes) or x.suite.counts_matches]
        return dict(self._run({entry: partial(in_one_stage, _verdict, entry, self.always) for entry in asked}))

    def measure(self, plan: Plan) -> Outcomes:
        """Suites of one method share their processes."""
        on_gpu = default_device() == "cuda"
        ways = {
            Method.ALL_FIGURES: self._all_figures if on_gpu else self._on_the_cpu,
            Method.GPU_TIME: self._gpu_time if on_gpu else self._on_the_cpu,
            Method.PASSES: self._passes,
            Method.COLD_START: self._cold_starts,
        }
        for way in dict.fromkeys(ways.values()):
            if part := {entry: variants for entry, variants in plan.items() if ways[entry.suite.method] == way}:
                yield from way(part)

    def _run(self, work: Mapping[K, Job[T]], share: int = 1) -> Iterator[tuple[K, T | Exception]]:
        return run_jobs(work, self.workers, share, self.time_limit)

    def _all_figures(self, plan: Plan) -> Outcomes:
        entries = {entry.task: entry for entry in plan}
        variants = {entry.task: names for entry, names in plan.items()}
        for task, row in side_by_side.outcomes(variants, self.workers, self.time_limit):
            yield entries[task], row if isinstance(row, Exception) else _variants(row)

    def _gpu_time(self, plan: Plan) -> Outcomes:
        fuse = "always" if self.always else "auto"
        work = {entry: partial(jobs.gpu_time, entry.task, variants, fuse) for entry, variants in plan.items()}
        with mock.patch.dict(os.environ, TORCHINDUCTOR_COMPILE_THREADS="1"):
            yield from self._run(work, _SHARE)

    def _on_the_cpu(self, plan: Plan) -> Outcomes:
        return self._run({entry: partial(jobs.on_the_cpu, entry.task, names) for entry, names in plan.items()}, _SHARE)

    def _passes(self, plan: Plan) -> Outcomes:
        return run_jobs({entry: partial(jobs.passes, entry.task) for entry in plan}, 1, len(plan), self.time_limit)

    def _cold_starts(self, plan: Plan) -> Outcomes:
        launcher = build_launcher() if torch.cuda.is_available() else None
        work = {
            (entry, name): partial(jobs.cold_start, entry.task, name, launcher)
            for entry in plan
            for name in plan[entry]
        }
        found = defaultdict[Entry, Variants](dict)
        # Or NVRTC finds an earlier run's machine code in CUDA's own cache.
        with mock.patch.dict(os.environ, CUDA_CACHE_DISABLE="1"):
            for (entry, name), seconds in self._run(work):
                if isinstance(seconds, Exception):
                    yield entry, seconds
                    continue
                found[entry][name] = {"seconds": seconds}
                if len(found[entry]) == len(plan[entry]):
                    yield entry, found[entry]
