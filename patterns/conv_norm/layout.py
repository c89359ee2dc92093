"""How a kernel's threads share a batch of images. cuda_kernels/conv_norm/cells.cuh explains the words."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from fusion_backend.pattern import Gpu

from .stage import Stage

WARP = 32
_THREADS = 256
_SM_THREADS = 1024  # at 64 registers each
_SLAB_BYTES = 128
_TURNED_LANES = 8  # so that a tile has at least 32 cells
_BYTES_AHEAD = 64  # that a thread has on their way from memory
_MAX_AHEAD = 4
_SECTOR_BYTES = 32
_GROUP_BYTES = 48 << 10  # of shared memory, which leave room for three more thread blocks
_MAX_GROUP_BYTES = 72 << 10
_SMALL_BYTES = 1 << 20  # that take less time than another launch, even on a few multiprocessors


@dataclass(frozen=True)
class Layout:
    pack: int
    lanes: int
    ahead: int
    threads: int
    blocks_per_sm: int
    down: int
    across: int
    segments: int
    segment_cells: int
    slab_channels: int
    slabs: int
    parts: int

    @property
    def blocks(self) -> int:
        return self.segments * self.slabs * self.parts

    @property
    def pitch(self) -> int:
        """The floats for each channel in the group kernel's shared memory. The padding avoids bank conflicts."""
        step = max(1, WARP // (self.lanes * self.pack))
        return self.segment_cells + (step - self.segment_cells) % (2 * step)

    @property
    def group_bytes(self) -> int:
        return 4 * self.slab_channels * self.pitch

    @property
    def static_group_bytes(self) -> int:
        """For each channel, two `Affine`s, and two sums in double for each warp and for the thread block."""
        return self.lanes * self.pack * 16 * (3 + self.threads // WARP)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def choose_pack(stage: Stage, tensors: Iterable[Tensor]) -> int:
    multiples = [n for x in tensors for n in (x.shape[1], x.storage_offset())]
    return math.gcd(4 if math.prod(stage.window) <= 4 else 2, *multiples)


def _ahead(stage: Stage, x: Tensor, pack: int) -> int:
    return min(_MAX_AHEAD, _power_of_two(_BYTES_AHEAD // (math.prod(stage.window) * pack * x.itemsize) or 1))


def streaming(
    gpu: Gpu, stage: Stage, x: Tensor, pack: int, *, covers: bool, turns: bool = False, backward: bool = False
) -> Layout:
    """For one pass over x. If it `covers` the images, it also visits the edges that the pool drops."""
    samples, channels, *size = x.shape
    down, across = map(ceil_div, size, stage.window) if covers else stage.pooled_shape(x)[2:]
    segments = samples if stage.norm == "group" else 1
    cells, packs, ahead = samples // segments * down * across, channels // pack, _ahead(stage, x, pack)

    # A small segment gets wider slabs, so that no row of threads is idle.
    lanes = max(_SLAB_BYTES // (pack * x.itemsize), _THREADS // _power_of_two(cells))
    lanes = min(lanes, _power_of_two(packs), _TURNED_LANES if turns else WARP)
    slabs = ceil_div(packs, lanes)
    blocks_per_sm = _SM_THREADS // _THREADS - backward  # a backward pass needs more registers
    wanted = gpu.multiprocessors * blocks_per_sm
    tiles = ceil_div(cells, _THREADS // lanes * ahead)
    parts = ceil_div(tiles, ceil_div(tiles, max(1, wanted // (segments * slabs))))
    slab = ceil_div(packs, slabs) * pack
    return Layout(pack, lanes, ahead, _THREADS, blocks_per_sm, down, across, segments, cells, slab, slabs, parts)


def grouped(gpu: Gpu, stage: Stage, x: Tensor, pack: int, groups: int) -> Layout | None:
    """For the group kernel, or None if whole groups would not fit in shared memory or not fill the GPU."""
    samples, channels, down, across = stage.pooled_shape(x)
    cells, unit = down * across, math.lcm(channels // groups, pack)
    least = min(channels, ceil_div(_SECTOR_BYTES, unit * x.itemsize) * unit)
    best = None
    for slab in range(least, min(channels, WARP * pack) + 1, unit):
        lanes, slabs = _power_of_two(slab // pack), ceil_div(channels, slab)
        if best and lanes * pack > slab:
            continue
        threads = _THREADS if 4 * slab * cells <= _GROUP_BYTES else 2 * _THREADS
        shape = down, across, samples, cells, slab, slabs, 1
        layout = Layout(pack, lanes, _ahead(stage, x, pack), threads, _SM_THREADS // threads, *shape)
        if best and (layout.group_bytes > _GROUP_BYTES or layout.blocks < 2 * gpu.multiprocessors):
            break
        best = layout
        if slab * x.itemsize >= _SLAB_BYTES and threads // lanes <= cells:
            break
    if best is None or best.group_bytes > min(_MAX_GROUP_BYTES, gpu.shared_bytes - best.static_group_bytes):
        return None
    return best if x.nbytes <= _SMALL_BYTES or 2 * best.blocks >= gpu.multiprocessors else None
