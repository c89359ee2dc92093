"""Collects the problems of one launch of cuda_kernels/gemm/grouped.cu, and writes its kernel."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Config, Gpu, Launch

from ..common.config import indented
from ..common.sizes import WARP, ceil_div, power_of_two
from .precision import Precision
from .source import Fields, Source
from .tiling import WARPS
from .work import Block, gemm_work, waiting_block

_THREADS = WARPS * WARP
_PACKET_BYTES, _LINE_BYTES = 16, 128
_ROWS_AHEAD = 8
_SHORT_LANES, _STRIDED_LANES = 16, 4  # along a row whose packets are short, or whose elements lie apart


@dataclass(frozen=True)
class _Problem:
    fields: Fields
    blocks: int
    lines: tuple[str, ...]
    shared_bytes: int
    block: Block
    duration: int  # of one thread block, in no unit


class Problems:
    """They do not depend on one another.

    With a `typical` number of rows, the kernel is tuned for that, and is the same for any real number.
    """

    def __init__(self, gpu: Gpu, precision: Precision, typical: int | None) -> None:
        self.source = Source(typical is not None)
        self._gpu, self._precision, self._typical = gpu, precision, typical
        self._problems: list[_Problem] = []
        self._instructions: dict[str, None] = {}

    def use_warpgroups(self, *instructions: str) -> None:
        self._instructions |= dict.fromkeys(['#include "gemm/streamed.cuh"', *instructions])

    def add(self, blocks: int, lines: Sequence[str], shared_bytes: int, block: Block, duration: int = 0) -> None:
        """Its arguments are those that the source has collected since the last one."""
        self._problems.append(_Problem(self.source.take_fields(), blocks, tuple(lines), shared_bytes, block, duration))

    def sum_rows(self, matrix: Tensor, sums: Tensor, own_rows: int) -> None:
        """Sums the rows of `matrix` in as many parts as the contiguous `sums` has rows, of about `own_rows` each."""
        width, splits, own_rows = matrix.shape[1], len(sums), own_rows or 1
        contiguous = matrix.stride(1) == 1
        pack = packed_neighbours(matrix, width, matrix.stride(0)) if contiguous else 1
        # Threads take a cache line of a row, or as much more as leaves each of them one round of requests.
        least = min(_LINE_BYTES // (pack * matrix.itemsize), _SHORT_LANES) if contiguous else _STRIDED_LANES
        lanes = max(least, _THREADS // power_of_two(ceil_div(own_rows, _ROWS_AHEAD)))
        lanes = min(lanes, power_of_two(width // pack))
        ahead = min(2 * _ROWS_AHEAD, power_of_two(ceil_div(own_rows * lanes, _THREADS)))
        arguments = self.source.number(splits), self.source.matrix(matrix, batch=0), self.source.matrix(sums[:1])
        call = f"sum_rows<{CUDA_TYPES[matrix.dtype]}, {pack}, {lanes}, {ahead}>(block, {', '.join(arguments)});"
        block = waiting_block(ceil_div(len(matrix) * lanes, splits * _THREADS * ahead))
        self.add(splits * ceil_div(width, lanes * pack), [call], 4 * pack * _THREADS, block)

    def launches(self) -> list[Launch]:
        if not any(problem.blocks for problem in self._problems):
            return []
        # Problems that differ only in their arguments share their code, or it would outgrow the instruction cache.
        kinds = defaultdict[Hashable, list[_Problem]](list)
        for problem in sorted(self._problems, key=lambda problem: -problem.duration):  # short ones then fill the gaps
            kinds[problem.fields.declarations, problem.lines].append(problem)
        problems = [problem for alike in kinds.values() for problem in alike]
        starts = accumulate((problem.blocks for problem in problems[:-1]), initial=0)
        config = self.source.definitions(*starts, *(x for problem in problems for x in problem.fields.arguments))
        config.write(*self._instructions)
        _write_problems(config, list(kinds.values()))
        kernel = config.kernel("gemm/grouped.cu", "linear_jobs", native=bool(self._instructions))
        grid, shared_bytes = sum(x.blocks for x in self._problems), max(x.shared_bytes for x in self._problems)
        work = gemm_work(self._gpu, self._precision, [(x.blocks, x.block) for x in self._problems])
        return [Launch(kernel, (grid,), _THREADS, config.arguments, shared_bytes, work, self.source.checks_index)]


def _write_problems(config: Config, kinds: Sequence[Sequence[_Problem]]) -> None:
    members, body, first = [], [], 0
    for i, (problem, *others) in enumerate(kinds):
        with config.struct(f"Problem{i}"):
            config.write(*problem.fields.declarations)
        members.append(f"Problem{i} kind{i}[{1 + len(others)}];")
        lines = [f"const auto t = problem_at(all.kind{i}, problem - {first});", *problem.lines, "return;"]
        first += 1 + len(others)
        body += [f"if (problem < {first}) {{", *indented(lines), "}"]
    with config.struct("Tensors"):
        config.write(f"i64 starts[{first}];", *members)
    config.function("void run_problem(const Tensors& all, int problem, unsigned block)", body)


def packed_neighbours(x: Tensor, *multiples: int) -> int:
    """How many neighbours one instruction can read, if the runs of them begin and end at these multiples."""
    return math.gcd(_PACKET_BYTES // x.itemsize, x.storage_offset(), *multiples)
