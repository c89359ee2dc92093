"""What a suite tells the runner."""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import geometric_mean

from fusion_backend.bench.task import PASSES, Task
from fusion_backend.report import Fusion

from .results import Result

COLUMNS = list(product(("fp32", "bf16"), PASSES))
SLOWEST_RATIO = 0.97  # of any row under default options


class Method(enum.Enum):
    ALL_FIGURES = enum.auto()  # those of `fusion-backend bench`
    GPU_TIME = enum.auto()  # and peak memory, which is far quicker
    PASSES = enum.auto()
    COLD_START = enum.auto()


def of_family(family: str, matches: Sequence[Fusion]) -> list[Fusion]:
    return [x for x in matches if x.family == family]


def takes_all(_: Task, matches: Sequence[Fusion]) -> bool:
    return all(x.applied for x in matches)


def slower_rows(results: Mapping[Task, Result]) -> Iterator[str]:
    for task, result in results.items():
        if result.taken is not False and result.gpu_ratio and result.gpu_ratio < SLOWEST_RATIO:
            yield f"{task}: the ratio in GPU time is {result.gpu_ratio:.2f}, and its bar {SLOWEST_RATIO}"


def bars(mean: float, tasks: Sequence[Task]) -> Callable[[Mapping[Task, Result]], Iterator[str]]:
    """No row may be slower than Inductor, and once all of `tasks` are measured, their GPU ratios have this mean."""

    def misses(results: Mapping[Task, Result]) -> Iterator[str]:
        yield from slower_rows(results)
        ratios = [ratio for task in tasks if task in results and (ratio := results[task].gpu_ratio)]
        if len(ratios) == len(tasks) and geometric_mean(ratios) < mean:
            yield f"the geometric mean in GPU time is {geometric_mean(ratios):.2f}, and its bar {mean}"

    return misses


@dataclass(frozen=True)
class Suite:
    """Each task is a row, and its `str` is the row's name in the results."""

    tasks: Sequence[Task]
    method: Method = Method.GPU_TIME
    baselines: Callable[[Task], Sequence[str]] = lambda _: ["inductor"]
    misses: Callable[[Mapping[Task, Result]], Iterable[str]] = slower_rows
    # For runs that fuse every match: whether these matches of "auto" take the row, and a mark for its cell in a table.
    takes: Callable[[Task, Sequence[Fusion]], bool] | None = None
    mark: Callable[[Task], str] | None = None
    counts_matches: bool = False
    is_large: bool = False  # so that without a GPU, its matches are counted on the meta device
