"""How the kernels share out their cells. cuda_kernels/conv_norm/pixels.cuh explains the words."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from fusion_backend.pattern import Gpu, Work

from ...common.sizes import FRAGMENT, RESERVED_BYTES, WARP, ceil_div, fragments_in
from ..tiling import QUAD_BYTES, Axis

_MOST_PLACES, _MOST_UNITS = 512, 8192  # of a window. Their tables are in constant memory.
_MOST_CELLS = 2048  # of a box
_CACHED_BYTES = 64 << 10  # that all patches leave to the L1 cache, for the filters
_REGISTERS = 1 << 16
_SPARE_REGISTERS = 26  # for addresses and counters
_BLOCKS = (8, 2), (4, 3), (4, 2), (8, 1)  # their warps, and how many share a multiprocessor

# Rough figures for a multiprocessor of an H100.
_PRODUCT_CYCLES = 4.2  # for 16 cells and 16 channels
_LOAD_CYCLES = 2.7  # for a factor
_HIDING_WARPS = 6  # with which the tail takes twice its instructions' time
_IDLE_SHARE = 0.5  # of a group's time, that a warp without one wastes
_UNIT_CYCLES = 0.7  # to stage one
_INSTRUCTION_CYCLES = 0.18
_RUN_CELLS = 16  # that each row of a box costs beyond its own, if it is written channel by channel
_MEMORY_CYCLES = 1200  # that a warp waits for stored pixels
_SECTOR_CELLS, _RAGGED_CYCLES = 8, 20  # for each channel of a group
_WAIT_CYCLES = 2600  # of a box, that other thread blocks may hide


@dataclass(frozen=True)
class Problem:
    axes: tuple[Axis, ...]
    cells: tuple[int, ...]  # of one image
    samples: int
    quads: int  # of a pixel in the patch, or 0 if the convolution's result is read from memory
    outputs: int
    exact: bool
    is_half: bool
    operands: int
    turned: int  # the neighbouring places that are written together, if that is channel by channel
    held: int  # the registers for each fragment of cells in which those wait, or a pool goes on
    summed: int  # and those of the sum over the image
    instructions: float  # of the tail, for a fragment of cells

    @functools.cached_property
    def steps(self) -> int:
        """In all places of a window."""
        taps = product(*([len(x.reads(pixel)) for pixel in range(x.window)] for x in self.axes))
        return sum(ceil_div(self.quads * math.prod(each), 2) for each in taps)


@dataclass(frozen=True)
class Boxes:
    gpu: Gpu
    problem: Problem
    box: tuple[int, ...]
    down: int
    warps: int
    blocks_per_sm: int

    @property
    def grid(self) -> tuple[int, ...]:
        """Of one image."""
        return tuple(map(ceil_div, self.problem.cells, self.box))

    @functools.cached_property
    def patch(self) -> tuple[int, ...]:
        return tuple(axis.span(n) for axis, n in zip(self.problem.axes, self.box, strict=True))

    @property
    def plane(self) -> int:
        """The distance between a pixel's quads. An odd one keeps them on different banks."""
        return math.prod(self.patch) | 1

    @property
    def patch_bytes(self) -> int:
        return QUAD_BYTES * (self.problem.quads * self.plane + 1)

    @property
    def operand_bytes(self) -> int:
        return 4 * FRAGMENT * fragments_in(self.problem.outputs)

    @property
    def turning_start(self) -> int:
        return self.patch_bytes + self.problem.operands * self.operand_bytes

    @property
    def shared_bytes(self) -> int:
        turned = self.problem.turned
        return self.turning_start + self.warps * 4 * QUAD_BYTES * (FRAGMENT * max(2, turned) + 2) * bool(turned)

    @property
    def fits(self) -> bool:
        """It does not depend on cuDNN's precision, which may change after the graph is compiled."""
        its, across = self.problem, fragments_in(self.problem.outputs)
        factors = 4 * (self.down + across * (2 if its.quads else 1))
        registers = self.down * (8 * across + its.held) + its.summed + factors + _SPARE_REGISTERS
        room = max(self.gpu.shared_bytes - _CACHED_BYTES, _CACHED_BYTES) // self.blocks_per_sm - RESERVED_BYTES
        most = min(255, _REGISTERS // (self.blocks_per_sm * self.warps * WARP))
        return registers <= most and self.shared_bytes <= room

    @property
    def _stored_cycles(self) -> float:
        """That a group's stored pixels take. With no products to hide behind, so do runs that end within a sector."""
        its = self.problem
        is_ragged = its.turned and its.cells[-1] % _SECTOR_CELLS
        waiting = math.prod(x.window for x in its.axes) * _MEMORY_CYCLES / (self.warps * self.blocks_per_sm)
        return waiting + _RAGGED_CYCLES * its.outputs * bool(is_ragged)

    @property
    def work(self) -> Work:
        its, across, cells = self.problem, fragments_in(self.problem.outputs), math.prod(self.box)
        groups, splits = ceil_div(cells, self.down * FRAGMENT), 1 + 2 * its.exact
        step = math.hypot(self.down * across * splits * _PRODUCT_CYCLES, (self.down + across) * _LOAD_CYCLES)
        waiting = 1 + _HIDING_WARPS / (self.warps * self.blocks_per_sm)
        tail = self.down * its.instructions * _INSTRUCTION_CYCLES * waiting
        group = (its.steps * step if its.quads else self._stored_cycles) + tail
        idle = -groups % self.warps * _IDLE_SHARE / self.blocks_per_sm
        staging = its.quads * math.prod(self.patch) * _UNIT_CYCLES + _WAIT_CYCLES / self.blocks_per_sm
        block = (groups + idle) * group * (1 + _RUN_CELLS * bool(its.turned) / self.box[-1]) + staging
        blocks = ceil_div(its.samples * math.prod(self.grid), self.gpu.multiprocessors)
        products = blocks * cells * its.steps * across * FRAGMENT * splits * (16 if its.is_half else 8)
        return Work((blocks + self.blocks_per_sm / 2) * block, products * (not its.is_half), products * its.is_half)


def _lengths(cells: int) -> list[int]:
    """Those that cut an axis into equal parts, or nearly."""
    near = {n for shift in range(9) for n in (1 << shift, 3 << shift)}
    return sorted({ceil_div(cells, ceil_div(cells, n)) for n in near})


def all_boxes(gpu: Gpu, problem: Problem) -> Iterator[Boxes]:
    if math.prod(x.window for x in problem.axes) > _MOST_PLACES or 2 * problem.steps > _MOST_UNITS:
        return
    if not all(x.is_regular for x in problem.axes):
        return
    shapes = (box for box in product(*map(_lengths, problem.cells)) if math.prod(box) <= _MOST_CELLS)
    downs = (4, 2, 1) if problem.quads else (2, 1)  # since more cells only save loads of the filters
    found = (Boxes(gpu, problem, box, down, *each) for box in shapes for down in downs for each in _BLOCKS)
    yield from (x for x in found if x.fits)


@functools.lru_cache(maxsize=64)
def best_boxes(gpu: Gpu, problem: Problem) -> Boxes | None:
    return min(all_boxes(gpu, problem), key=lambda x: x.work.cycles, default=None)
