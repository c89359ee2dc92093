"""Runs jobs in processes of their own, which work side by side and take turns at timing."""

import enum
import multiprocessing
import os
import pickle
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor, wait
from typing import Any, TypeVar

K = TypeVar("K")
T = TypeVar("T")

_SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork


class Turn(enum.Enum):
    """How a job's next stage runs. Its first runs side by side."""

    SIDE_BY_SIDE = enum.auto()
    ALONE = enum.auto()


Stages = Generator[Turn, None, T]
Job = Callable[[], Stages[T]]

_started: dict[int, Stages[Any]] = {}  # in a worker's process


def in_one_stage(function: Callable[..., T], *arguments: Any) -> Stages[T]:
    yield from ()
    return function(*arguments)


def _next_stage(number: int, job: Job[Any]) -> Any:
    try:
        if number not in _started:
            _started[number] = job()
        return next(_started[number])
    except StopIteration as end:
        del _started[number]
        return end.value
    except Exception as error:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:  # as for Dynamo's errors, which hold frames
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        raise


class _Worker:
    """A process that starts with its first call. A failed call ends it, since CUDA's errors outlast their cause."""

    def __init__(self) -> None:
        self.turns: dict[int, Turn] = {}  # of the jobs that it has started
        self._pool: ProcessPoolExecutor | None = None

    def next_stage(self, number: int, job: Job[Any], time_limit: float | None) -> Any:
        """The job's next turn, its result, or what it raised."""
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, _SPAWN)
            self._pid = self._pool.submit(os.getpid).result()
        try:
            stage = self._pool.submit(_next_stage, number, job)
            if not wait([stage], time_limit).done:
                raise TimeoutError(f"a stage took over {time_limit:g} s")
            return stage.result()
        except Exception as error:
            if not isinstance(error, BrokenExecutor):  # or it is dead already
                os.kill(self._pid, signal.SIGKILL)
            self.close()
            return error

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None


class _Round:
    """Takes jobs from `waiting` until its workers are full, and runs those to their ends."""

    def __init__(self, jobs: list[Job[Any]], waiting: deque[int], share: int, time_limit: float | None) -> None:
        self._jobs, self._waiting, self._share, self._time_limit = jobs, waiting, share, time_limit
        self._ended = deque[tuple[int, Any]]()

    def _advance(self, worker: _Worker, number: int) -> None:
        outcome = worker.next_stage(number, self._jobs[number], self._time_limit)
        if isinstance(outcome, Turn):
            worker.turns[number] = outcome
            return
        worker.turns.pop(number, None)
        self._ended.append((number, outcome))
        if isinstance(outcome, Exception):  # the process took its other jobs with it
            self._waiting.extend(worker.turns)
            worker.turns.clear()

    def _fill(self, worker: _Worker) -> None:
        while len(worker.turns) < self._share:
            try:
                number = self._waiting.popleft()
            except IndexError:
                return
            self._advance(worker, number)

    def _side_by_side(self, worker: _Worker) -> None:
        while ready := [number for number, turn in worker.turns.items() if turn is Turn.SIDE_BY_SIDE]:
            self._advance(worker, ready[0])

    def _take_ended(self) -> Iterator[tuple[int, Any]]:
        while self._ended:
            yield self._ended.popleft()

    def run(self, count: int) -> Iterator[tuple[int, Any]]:
        workers = [_Worker() for _ in range(count)]
        with ThreadPoolExecutor(count) as threads:
            try:
                list(threads.map(self._fill, workers))
                while self._ended or any(worker.turns for worker in workers):
                    yield from self._take_ended()
                    list(threads.map(self._side_by_side, workers))
                    homes = {number: worker for worker in workers for number in worker.turns}
                    for number, worker in sorted(homes.items()):
                        if number in worker.turns:
                            self._advance(worker, number)
                            yield from self._take_ended()
            finally:
                list(threads.map(_Worker.close, workers))


def run_jobs(
    jobs: Mapping[K, Job[T]], workers: int, share: int = 1, time_limit: float | None = None
) -> Iterator[tuple[K, T | Exception]]:
    """Gives each job's result, or what it raised. No other job runs during a stage that asks to be alone.

    A process holds `share` unfinished jobs at most, and gives way to a new one when all processes have finished theirs.
    `time_limit` is in seconds, for each stage.
    """
    keys, waiting = list(jobs), deque(range(len(jobs)))
    while waiting:
        for number, outcome in _Round(list(jobs.values()), waiting, share, time_limit).run(workers):
            yield keys[number], outcome
