"""Processes that compile tasks side by side, keep the results, and then take turns at timing them."""

import contextlib
import multiprocessing
import queue
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from . import measure
from .task import Task

T = TypeVar("T")

SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork


class Processes(contextlib.ExitStack):
    def __init__(self, count: int) -> None:
        super().__init__()
        self._all = [self.enter_context(ProcessPoolExecutor(1, SPAWN)) for _ in range(count)]
        self._homes: dict[Task, ProcessPoolExecutor] = {}

    def side_by_side(self, function: Callable[[Task], T], tasks: Iterable[Task]) -> dict[Task, Future[T]]:
        """Gives each task to the process that has been idle for longest, and waits for them all."""
        idle = queue.SimpleQueue[ProcessPoolExecutor]()
        for process in self._all:
            idle.put(process)

        def run(task: Task) -> T:
            process = self._homes[task] = idle.get()
            try:
                return process.submit(function, task).result()
            finally:
                idle.put(process)

        with ThreadPoolExecutor(len(self._all)) as threads:
            return {task: threads.submit(run, task) for task in tasks}

    def submit(self, function: Callable[..., T], task: Task, *arguments: Any) -> Future[T]:
        """To the process that was given the task."""
        return self._homes[task].submit(function, task, *arguments)

    def start_profilers(self, tasks: Iterable[Task]) -> None:
        wait([process.submit(measure.start_profiler) for process in {self._homes[task] for task in tasks}])
