"""Chooses how a `Gemm` of cuda_kernels/gemm/grouped.cuh cuts up its product."""

import functools
import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from ..common.sizes import FRAGMENT, ceil_div, fragments_in
from .precision import FRAGMENT_BYTES, Precision

WARPS = 8

_MAX_SHARED_BYTES = 96 << 10  # which every GPU has

# A rough model in cycles, fitted on an H100.
_L2_CYCLES_PER_BYTE = 1 / 60  # of one multiprocessor
_LATENCY_CYCLES = 750
_BARRIER_CYCLES = 220
_EPILOGUE_CYCLES = 190  # for each fragment
_LAUNCH_CYCLES = 4000


class Tiling(NamedTuple):
    """The parameters of a `Gemm`, and the number of thread blocks that split its sum."""

    down: int
    across: int
    warp_rows: int
    warp_columns: int
    batch: int
    splits: int

    @property
    def shares(self) -> int:
        return WARPS // (self.warp_rows * self.warp_columns)

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        tile = FRAGMENT * self.down * self.warp_rows, FRAGMENT * self.across * self.warp_columns
        return ceil_div(rows, tile[0]), ceil_div(columns, tile[1])

    @property
    def factor_fragments(self) -> int:
        """Of both factors, that a thread block reads for each fragment along the sum."""
        return self.down * self.warp_rows + self.across * self.warp_columns

    def shared_bytes(self, precision: Precision) -> int:
        if self.shares > 1:
            return WARPS * self.down * self.across * FRAGMENT_BYTES["float"]
        return 2 * self.batch * self.factor_fragments * precision.fragment_bytes

    def sum_cycles(self, precision: Precision, depth: int, itemsize: int) -> float:
        """Of one thread block."""
        m, n, _, _, batch, splits = self
        work: float = m * n * precision.product_cycles
        if self.shares > 1:
            work += (m + n) * precision.cast_cycles
        else:
            work += (m + n) * precision.read_cycles + self.factor_fragments / WARPS * precision.cast_cycles
            work += _BARRIER_CYCLES / batch
        moved = self.shares * self.factor_fragments * FRAGMENT * FRAGMENT * itemsize
        step = math.hypot(2 * work, moved * _L2_CYCLES_PER_BYTE, _LATENCY_CYCLES / batch)  # two warps share a scheduler
        return ceil_div(fragments_in(depth), splits * self.shares) * step

    @property
    def end_cycles(self) -> float:
        return 3 * _LATENCY_CYCLES + self.down * self.across * _EPILOGUE_CYCLES


def _tilings(precision: Precision, depth: int, itemsize: int) -> Iterator[Tiling]:
    """Those whose sums and requests fit in registers, with no split among thread blocks."""
    for m, n, warp_rows, warp_columns in product((1, 2, 4), (1, 2, 4), (1, 2, 4, 8), (1, 2, 4, 8)):
        tiling = Tiling(m, n, warp_rows, warp_columns, 1, 1)
        if warp_rows * warp_columns > WARPS or (m * n > 8 and (precision.is_split or tiling.shares > 1)):
            continue
        spare = 128 if m * n <= 2 else 96 if m * n <= 4 else 64
        if tiling.shares > 1:
            most = spare // (2 * itemsize * (m + n))
        else:
            most = spare * WARPS // (2 * itemsize * tiling.factor_fragments)
            most = min(most, _MAX_SHARED_BYTES // tiling.shared_bytes(precision))
        if most:
            yield tiling._replace(
                batch=min(1 << most.bit_length() - 1, 8, ceil_div(fragments_in(depth), tiling.shares) or 1)
            )


@functools.lru_cache(maxsize=1024)
def choose_tiling(
    precision: Precision,
    rows: int,
    columns: tuple[int, ...],
    depth: int,
    itemsize: int,
    multiprocessors: int,
    most_splits: int,
    weights: int = 1,
    by_columns: bool = False,
) -> Tiling:
    """For [rows, depth] by [depth, n] products, one for each n in `columns`, on that many multiprocessors.

    The columns' fragments may come from several `weights` in turn.
    Factors that are staged `by_columns` leave fewer registers for sums.
    """

    def tiles(tiling: Tiling) -> int:
        return sum(math.prod(tiling.grid(rows, n)) for n in columns)

    def cycles(tiling: Tiling) -> float:
        splits, block = tiling.splits, tiling.sum_cycles(precision, depth, itemsize) + tiling.end_cycles
        sums = _LAUNCH_CYCLES + splits * rows * sum(columns) * 8 * _L2_CYCLES_PER_BYTE / multiprocessors
        return ceil_div(tiles(tiling) * splits, multiprocessors) * block + sums * (splits > 1)

    found = [x for x in _tilings(precision, depth, itemsize) if x.across % weights == 0]
    found = [x for x in found if not by_columns or x.down * x.across <= 8]
    found += [x._replace(splits=n) for x in found if (n := min(most_splits, multiprocessors // tiles(x))) > 1]
    return min(found, key=cycles)
