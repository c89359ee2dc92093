"""How the kernel that convolves shares out its work. cuda_kernels/conv_norm/convolve.cuh explains the words."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from fusion_backend.pattern import Gpu, Work

from ..common.sizes import FRAGMENT, WARP, ceil_div

WARPS = 8

QUAD_BYTES = 16
_AFFINE_BYTES = 16
_MAX_PRODUCTS = 256  # of a window's pixels and the taps, all of which are unrolled
_SPARE_REGISTERS = 222  # beside those for addresses and counters

# Rough figures for a multiprocessor of an H200.
_CYCLES_PER_US = 1750
_PRODUCT_CYCLES = 3.4  # for 16 cells and 16 channels
_LOAD_CYCLES = 1.5  # for a fragment, as far as products do not hide it
_RESULT_CYCLES = 16  # for a fragment
_SLICE_CYCLES = 500
_FILTER_BYTES_PER_CYCLE = 20
_START_CYCLES, _OVERRUN = 10_000, 1.3  # what the kernel takes beyond those figures


class Axis(NamedTuple):
    """As in cuda_kernels/conv_norm/taps.cuh."""

    window: int
    taps: int
    per_pixel: int
    per_tap: int
    start: int
    divisor: int

    def reads(self, pixel: int) -> dict[int, int]:
        """For each tap that this pixel of the first window has, where it reads the input."""
        places = enumerate(pixel * self.per_pixel + tap * self.per_tap + self.start for tap in range(self.taps))
        return {tap: x // self.divisor for tap, x in places if x % self.divisor == 0}

    @property
    def offsets(self) -> list[int]:
        return [x for pixel in range(self.window) for x in self.reads(pixel).values()]

    @property
    def is_regular(self) -> bool:
        """Whether all windows read alike."""
        return self.window * self.per_pixel % self.divisor == 0 and bool(self.offsets)

    @property
    def step(self) -> int:
        return self.window * self.per_pixel // self.divisor

    def span(self, cells: int) -> int:
        return self.step * (cells - 1) + max(self.offsets) - min(self.offsets) + 1

    def __str__(self) -> str:
        return f"Axis<{', '.join(map(str, (*self, min(self.offsets), self.span(1))))}>"


class Problem(NamedTuple):
    down: Axis
    across: Axis
    samples: int
    cells: tuple[int, ...]  # of one image
    inputs: int
    outputs: int
    factor_bytes: int
    exact: bool  # whether float32 takes three products
    moments: bool
    per_register: int  # the input's channels that a register fetches


@dataclass(frozen=True)
class Tiling:
    gpu: Gpu
    problem: Problem
    down: int
    across: int
    warps_across: int
    slice_steps: int

    @property
    def chunk(self) -> int:
        return FRAGMENT * self.across * self.warps_across

    @property
    def chunks(self) -> int:
        return ceil_div(self.problem.outputs, self.chunk)

    @property
    def warps_down(self) -> int:
        return WARPS // self.warps_across

    @property
    def tiles(self) -> tuple[int, int]:
        """Those of one image."""
        return ceil_div(self.problem.cells[0], self.warps_down * self.down), ceil_div(self.problem.cells[1], FRAGMENT)

    @property
    def tile_count(self) -> int:
        return self.problem.samples * math.prod(self.tiles)

    @property
    def parts(self) -> int:
        return min(self.tile_count, max(1, self.gpu.multiprocessors // self.chunks))

    @property
    def shared_bytes(self) -> int:
        (height, width), step = self._patch, self.problem.across.step
        return self._filter_bytes + 2 * height * ceil_div(width, step) * step * (2 * self.slice_steps + 1) * QUAD_BYTES

    @property
    def spills(self) -> bool:
        its = self.problem
        sums = 8 * self.down * self.across * its.down.window * its.across.window
        fetched = ceil_div(math.prod(self._patch), WARPS * WARP) * min(self._slice, its.inputs) // its.per_register
        fragments = 4 * (its.down.span(self.down) + 2) * (1 + its.exact)
        return sums + fetched + fragments + 13 * self.across * its.moments > _SPARE_REGISTERS

    @property
    def microseconds(self) -> float:
        its, fragments = self.problem, self.down * self.across
        products = len(its.down.offsets) * len(its.across.offsets) * fragments * (1 + 2 * its.exact)
        loads = its.across.span(1) * its.down.span(self.down) + len(its.across.offsets) * its.down.taps * self.across
        step = WARPS * (products * _PRODUCT_CYCLES + loads * _LOAD_CYCLES * (1 + 2 * its.exact))
        results = WARPS * fragments * its.down.window * its.across.window * _RESULT_CYCLES
        tile = self._slices * (self.slice_steps * step + _SLICE_CYCLES) + results
        block = ceil_div(self.tile_count, self.parts) * tile + self._filter_bytes / _FILTER_BYTES_PER_CYCLE
        return ceil_div(self.chunks, self.gpu.multiprocessors) * block / _CYCLES_PER_US

    @property
    def work(self) -> Work:
        its = self.problem
        taps = len(its.down.offsets) * len(its.across.offsets)
        products = its.samples * math.prod(its.cells) * its.inputs * its.outputs * taps * (1 + 2 * its.exact)
        share, is_half = products / self.gpu.multiprocessors, its.factor_bytes == 2
        return Work(
            _START_CYCLES + _OVERRUN * self.microseconds * _CYCLES_PER_US, share * (not is_half), share * is_half
        )

    @property
    def _slice(self) -> int:
        return self.slice_steps * 2 * QUAD_BYTES // self.problem.factor_bytes

    @property
    def _slices(self) -> int:
        return ceil_div(self.problem.inputs, self._slice)

    @property
    def _patch(self) -> tuple[int, int]:
        return self.problem.down.span(self.warps_down * self.down), self.problem.across.span(FRAGMENT)

    @property
    def _filter_bytes(self) -> int:
        tap = self._slices * self._slice * self.chunk * self.problem.factor_bytes + QUAD_BYTES
        return self.problem.down.taps * self.problem.across.taps * tap


def tilings(gpu: Gpu, problem: Problem) -> Iterator[Tiling]:
    """Whether there is any depends only on the GPU, the filters' shape, the axes and the factors' size."""
    axes = problem.down, problem.across
    if math.prod(x.window * x.taps for x in axes) > _MAX_PRODUCTS:
        return
    if not all(x.is_regular for x in axes):
        return
    for choice in product((2, 1), (2, 1), (1, 2, 4), (4, 2, 1)):
        tiling = Tiling(gpu, problem, *choice)
        if tiling.shared_bytes + tiling.chunk * _AFFINE_BYTES <= gpu.shared_bytes:
            yield tiling


def best_tiling(gpu: Gpu, problem: Problem) -> Tiling | None:
    return min(tilings(gpu, problem), key=lambda x: (x.spills, x.microseconds), default=None)
