"""How a kernel's threads share a batch of images. cuda_kernels/conv_norm/cells.cuh explains the words."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from fusion_backend.pattern import Gpu

from ..common.sizes import WARP, ceil_div, power_of_two
from .stage import Stage, is_channels_last

_THREADS = 256
_SM_THREADS = 1024  # at 64 registers each
_CHUNK_BYTES = 128
_TURNED_LANES = 8  # so that a tile has at least 32 cells
_BYTES_AHEAD = 64  # that a thread has on their way from memory
_MAX_AHEAD = 4
_SECTOR_BYTES = 32
_GROUP_BYTES = 48 << 10  # of shared memory, which leave room for three more thread blocks
_MAX_GROUP_BYTES = 72 << 10
_MAX_STATIC_BYTES = 48 << 10
_SMALL_BYTES = 1 << 20  # that take less time than another launch, even on a few multiprocessors


@dataclass(frozen=True)
class Layout:
    pack: int
    lanes: int
    ahead: int
    threads: int
    blocks_per_sm: int
    cell: tuple[int, ...]  # its size in each dimension
    cells: tuple[int, ...]  # those of one image that are visited
    segments: int
    segment_cells: int
    chunk_channels: int
    chunks: int
    parts: int

    @property
    def blocks(self) -> int:
        return self.segments * self.chunks * self.parts

    @property
    def pitch(self) -> int:
        """The floats for each channel in the group kernel's shared memory. The padding avoids bank conflicts."""
        step = max(1, WARP // (self.lanes * self.pack))
        return self.segment_cells + (step - self.segment_cells) % (2 * step)

    @property
    def group_bytes(self) -> int:
        return 4 * self.chunk_channels * self.pitch

    def static_group_bytes(self, turns: bool) -> int:
        """For each channel, two `Affine`s, two sums in double for each warp and for the thread block, and any tile."""
        tile = 4 * (self.threads // self.lanes * self.ahead + 1) if turns else 0
        return self.lanes * self.pack * (16 * (3 + self.threads // WARP) + tile)


def choose_pack(stage: Stage, tensors: Iterable[Tensor], backward: bool = False) -> int:
    """`tensors` are those that are read channels-last. A slice of the channels may be among them."""
    multiples = [n for x in tensors for n in (x.shape[1], x.storage_offset(), pitch(x) or 0)]
    return math.gcd(4 if _pixels(stage, backward) <= (9 if stage.slides else 4) else 2, *multiples)


def pitch(x: Tensor) -> int | None:
    """The distance between pixels, if x is channels-last or a slice of the channels of such images."""
    if is_channels_last(x):
        return x.shape[1]
    dims = [dim for dim in (*range(x.dim() - 1, 1, -1), 0) if x.shape[dim] > 1]
    even = all(x.stride(outer) == x.stride(inner) * x.shape[inner] for inner, outer in pairwise(dims))
    return x.stride(dims[0]) if dims and even and x.stride(1) == 1 and x.stride(dims[0]) < 1 << 32 else None


def _pixels(stage: Stage, backward: bool) -> int:
    """How many a thread loads for each cell, not counting a pooled gradient."""
    if stage.slides and backward:
        reaches = (
            (k - 1 - p) // s + (s - 1 + p) // s + 1
            for k, s, p in zip(stage.window, stage.stride, stage.padding, strict=True)
        )
        return math.prod(stage.stride) + math.prod(reaches)
    return math.prod(stage.window) * (1 + ("residual" in stage.before.inputs or (backward and stage.skip is not None)))


def _ahead(pixels: int, x: Tensor, pack: int) -> int:
    return min(_MAX_AHEAD, power_of_two(_BYTES_AHEAD // (pixels * pack * x.itemsize) or 1))


def streaming(
    gpu: Gpu, stage: Stage, x: Tensor, pack: int, *, covers: bool, turns: bool = False, backward: bool = False
) -> Layout:
    """For one pass over x. If it `covers` the images, it also visits the edges that the pool drops."""
    samples, channels, *size = x.shape
    cell = (stage.stride if covers else (1, 1)) if stage.slides else stage.window_in(x)
    visited = tuple(map(ceil_div, size, cell)) if covers else stage.pooled_shape(x)[2:]
    segments = samples if stage.norm == "group" else 1
    cells, packs = samples // segments * math.prod(visited), channels // pack
    ahead = _ahead(_pixels(stage, backward), x, pack)

    # A small segment gets wider chunks, so that no row of threads is idle.
    tuned_cells = cells if stage.norm == "group" else (stage.tuned_samples or samples) * math.prod(visited)
    lanes = max(_CHUNK_BYTES // (pack * x.itemsize), _THREADS // power_of_two(tuned_cells))
    lanes = min(lanes, power_of_two(packs), _TURNED_LANES if turns else WARP)
    chunks = ceil_div(packs, lanes)
    blocks_per_sm = _SM_THREADS // _THREADS - backward  # a backward pass needs more registers
    wanted = gpu.multiprocessors * blocks_per_sm
    tiles = ceil_div(cells, _THREADS // lanes * ahead)
    parts = ceil_div(tiles, ceil_div(tiles, max(1, wanted // (segments * chunks))))
    chunk = ceil_div(packs, chunks) * pack
    return Layout(pack, lanes, ahead, _THREADS, blocks_per_sm, cell, visited, segments, cells, chunk, chunks, parts)


def grouped(gpu: Gpu, stage: Stage, x: Tensor, pack: int, groups: int) -> Layout | None:
    """For the group kernel, or None if whole groups would not fit in shared memory or not fill the GPU."""
    samples, channels, *size = stage.pooled_shape(x)
    cells, unit, tuned = math.prod(size), math.lcm(channels // groups, pack), stage.tuned_samples or samples
    least = min(channels, ceil_div(_SECTOR_BYTES, unit * x.itemsize) * unit)
    best = None
    for chunk in range(least, min(channels, WARP * pack) + 1, unit):
        lanes, chunks = power_of_two(chunk // pack), ceil_div(channels, chunk)
        if best and lanes * pack > chunk:
            continue
        threads = _THREADS if 4 * chunk * cells <= _GROUP_BYTES else 2 * _THREADS
        shape = stage.window_in(x), tuple(size), samples, cells, chunk, chunks, 1
        layout = Layout(pack, lanes, _ahead(math.prod(stage.window), x, pack), threads, _SM_THREADS // threads, *shape)
        if best and (layout.group_bytes > _GROUP_BYTES or tuned * chunks < 2 * gpu.multiprocessors):
            break
        best = layout
        if chunk * x.itemsize >= _CHUNK_BYTES and threads // lanes <= cells:
            break
    if best is None or (static := best.static_group_bytes(not is_channels_last(x))) > _MAX_STATIC_BYTES:
        return None
    if best.group_bytes > min(_MAX_GROUP_BYTES, gpu.shared_bytes - static):
        return None
    return best if tuned * x[0].nbytes <= _SMALL_BYTES or 2 * tuned * best.chunks >= gpu.multiprocessors else None
