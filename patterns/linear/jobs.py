"""Writes the launches of the jobs kernel: cuda_kernels/linear/jobs.cuh has the kinds of job."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from torch import Tensor

from fusion_backend.pattern import Gpu, Kernel, Launch

from .program import Step
from .source import BLOCK, PRECISION_TYPES, WARP, Source, blocks_in, ceil_div, indented

_WARPS = 8
_FLOAT_BLOCK_BYTES = 4 * BLOCK * BLOCK

# A rough model in cycles, which only ranks tilings: a warp's product of two blocks, and its cast of one.
_PRODUCT_CYCLES = {"float32": 52, "tf32": 26, "float16": 13, "bfloat16": 13}
_LOAD_CYCLES = {"float32": 56, "tf32": 32, "float16": 28, "bfloat16": 28}
_L2_CYCLES_PER_BYTE = 1 / 40  # of one multiprocessor
_LATENCY_CYCLES = 800
_LAUNCH_CYCLES = 4000


class Tiling(NamedTuple):
    """The parameters of a `ProductJob`, and the number of thread blocks that split its sum."""

    down: int
    across: int
    warp_rows: int
    warp_columns: int
    batch: int
    splits: int

    @property
    def shares(self) -> int:
        return _WARPS // (self.warp_rows * self.warp_columns)

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        tile = BLOCK * self.down * self.warp_rows, BLOCK * self.across * self.warp_columns
        return ceil_div(rows, tile[0]), ceil_div(columns, tile[1])


@functools.lru_cache(maxsize=1024)
def choose_tiling(
    precision: str, rows: int, columns: int, depth: int, itemsize: int, multiprocessors: int, may_split: bool
) -> Tiling:
    """For a [rows, depth] by [depth, columns] product that has that many multiprocessors to itself."""

    def cycles(tiling: Tiling) -> float:
        m, n, warp_rows, warp_columns, batch, splits = tiling
        down, across = tiling.grid(rows, columns)
        rounds = ceil_div(blocks_in(depth), splits * tiling.shares * batch)
        work = 2 * batch * (m * n * _PRODUCT_CYCLES[precision] + (m + n) * _LOAD_CYCLES[precision])
        moved = tiling.shares * batch * (m * warp_rows + n * warp_columns) * BLOCK * BLOCK * itemsize
        busy = rounds * max(work, moved * _L2_CYCLES_PER_BYTE) + m * n * (tiling.shares > 1) * 150
        waiting = (rounds + 2) * _LATENCY_CYCLES / 2
        sums = _LAUNCH_CYCLES + splits * rows * columns * 8 * _L2_CYCLES_PER_BYTE / multiprocessors
        return ceil_div(down * across * splits, multiprocessors) * (busy + waiting) + sums * (splits > 1)

    found = []
    for m, n, warp_rows, warp_columns in product((1, 2, 4), (1, 2, 4), (1, 2, 4, 8), (1, 2, 4, 8)):
        grid = warp_rows * warp_columns
        if grid > _WARPS or (m * n > 8 and (precision == "float32" or grid < _WARPS)):
            continue
        in_flight = (96 if m * n <= 4 else 64) // (2 * itemsize * (m + n))
        batch = max(1, min(in_flight, 4, ceil_div(blocks_in(depth) * grid, _WARPS)))
        tiling = Tiling(m, n, warp_rows, warp_columns, batch, 1)
        down, across = tiling.grid(rows, columns)
        found.append(tiling)
        if may_split and (splits := multiprocessors // max(1, down * across)) > 1:
            found.append(tiling._replace(splits=splits))
    return min(found, key=cycles)


@dataclass(frozen=True)
class _Job:
    blocks: int
    lines: Sequence[str]
    shared_bytes: int


class Jobs:
    """Jobs that do not depend on one another, for one launch."""

    def __init__(self, gpu: Gpu, precision: str) -> None:
        self._gpu, self._precision, self._source = gpu, precision, Source()
        self._jobs: list[_Job] = []

    def step(self, step: Step, rows: int, values: Mapping[int, Tensor], multiprocessors: int) -> None:
        source = self._source

        def by_rows(value: int) -> str:
            return source.matrix(values[value].expand(rows, step.width), batch=0)

        depth = sum(values[term.value].shape[1] for term in step.terms)
        itemsize = max((values[x].itemsize for term in step.terms for x in (term.value, term.weight)), default=4)
        tiling = choose_tiling(self._precision, rows, step.width, depth, itemsize, multiprocessors, False)
        factors = [
            (source.matrix(values[term.value], batch=0), source.matrix(term.factor(values[term.weight])))
            for term in step.terms
        ]
        arguments = [source.function(step.expression), "y", *(f"{by_rows(x)}.load(m, n)" for x in step.operands)]
        epilogue = [f"const auto r = pointwise({', '.join(arguments)});"]
        epilogue += [f"{by_rows(x)}.store(m, n, r[{i}]);" for i, x in enumerate(step.results)]
        self._product(tiling, rows, step.width, factors, epilogue)

    def outer_product(self, left: Tensor, right: Tensor, result: Tensor, tiling: Tiling, stride: int) -> None:
        """`result = left.T @ right`. Each of the tiling's splits writes a part of it, `stride` after the one before."""
        factors = self._source.matrix(left.T, batch=1), self._source.matrix(right.T, batch=1)
        epilogue = f"{self._source.matrix(result)}.shifted(i64(job.split) * {stride}).store(m, n, y);"
        self._product(tiling, len(result), result.shape[1], [factors], [epilogue])

    def sum_rows(self, matrix: Tensor, sums: Tensor) -> None:
        """Sums the rows of `matrix` in as many parts as `sums`, which is contiguous, has rows."""
        (rows, width), splits = matrix.shape, len(sums)
        # A warp takes up to four blocks of rows at once. More rows than that are split over the warps.
        columns = max(1, _WARPS >> (ceil_div(blocks_in(rows) or 1, 4 * splits) - 1).bit_length())
        arguments = self._source.number(splits), self._source.matrix(matrix, batch=0), self._source.matrix(sums[:1])
        call = f"sum_rows_job<{columns}>(block, {', '.join(arguments)});"
        self._jobs.append(_Job(splits * ceil_div(blocks_in(width), columns), [call], _WARPS * _FLOAT_BLOCK_BYTES))

    def _product(
        self, tiling: Tiling, rows: int, columns: int, factors: Sequence[tuple[str, str]], epilogue: Sequence[str]
    ) -> None:
        down, across = tiling.grid(rows, columns)
        kind = f"ProductJob<{', '.join(map(str, [PRECISION_TYPES[self._precision], *tiling[:-1]]))}>"
        lines = [
            f"{kind} job(block, {across}, {self._source.number(tiling.splits) if tiling.splits > 1 else 1});",
            *(f"job.multiply_add({a}, {b});" for a, b in factors),
            *("job.finish([&](int m, int n, const Block<float>& y) {", *indented(epilogue), "});"),
        ]
        shared_bytes = _WARPS * tiling.down * tiling.across * _FLOAT_BLOCK_BYTES * (tiling.shares > 1)
        self._jobs.append(_Job(down * across * tiling.splits, lines, shared_bytes))

    def launches(self) -> list[Launch]:
        if not any(job.blocks for job in self._jobs):
            return []
        body = []
        for job in self._jobs:
            count = self._source.number(job.blocks)
            body += [f"if (block < {count}) {{", *indented([*job.lines, "return;"]), "}", f"block -= {count};"]
        lines = ["__device__ __forceinline__ void run_job(const Tensors& t, unsigned block) {", *indented(body), "}"]
        kernel = Kernel("linear/jobs.cu", "linear_jobs", self._source.text(lines))
        grid, shared_bytes = sum(job.blocks for job in self._jobs), max(job.shared_bytes for job in self._jobs)
        return [Launch(kernel, (grid,), _WARPS * WARP, self._source.arguments, shared_bytes)]
