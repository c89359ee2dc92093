"""The tiling of the GEMMs in cuda_kernels/gemm/wide.cuh and streamed.cuh."""

import functools
import math
from typing import NamedTuple

from fusion_backend.pattern import Gpu

from ..common.sizes import FRAGMENT, ceil_div, fragments_in
from .precision import FINE_FLOAT32, Precision
from .warpgroup import has_warpgroups, ring_bytes, strip_bytes

_TILE_ROWS = 8 * FRAGMENT
_LEAST_DEPTH, _LEAST_SPLIT_DEPTH = 256, 512  # of a thread block's sum, below which its start and end take too long
_LEAST_LAYER_ROWS = 64  # where those are the cast factor
_WIDE = 512  # on both sides of a weight. For a narrower one's gradient, a cast's memory and time do not pay.
_SHORT_DEPTH, _FEW_PRODUCTS = 384, 1 << 31

# A rough model that ranks tilings. Its unit is the time for one fragment of terms in one column of a tile's fragments.
_ENDS = 75.0  # of a thread block
_JOINED = 20.0  # for each split of a tile, if its last thread block adds them up
_ADDED = 85.0  # for each wave of thread blocks, if a later launch does
_CAST = 0.03  # for a fragment of a streamed factor


class _Form(NamedTuple):
    """Larger numbers would spill."""

    most_across: int  # fragments in a tile's row
    batch: int  # fragments of terms
    left: float  # the time for a fragment of the left factor's terms
    ahead: int = 0  # in a streamed GEMM: the batches of the left factor that are on their way,
    slots: int = 0  # and those of the right one


_STAGED = {"Split<__nv_bfloat16>": _Form(9, 2, 8), "Tf32": _Form(13, 2, 8)}
_STREAMED = {
    "Split<float>": _Form(8, 4, 2, 1, 3),
    "Split<__nv_bfloat16>": _Form(8, 4, 2.5, 1, 3),
    "Tf32": _Form(13, 2, 8, 3, 4),
    "__half": _Form(13, 4, 8, 2, 4),
    "__nv_bfloat16": _Form(13, 4, 8, 2, 4),
}


class WideTiling(NamedTuple):
    precision: Precision
    streamed: bool  # whether an earlier launch casts the right factor
    across: int
    splits: int
    transposed: bool = False  # whether the two factors change places

    @property
    def _form(self) -> _Form:
        return (_STREAMED if self.streamed else _STAGED)[self.precision.type]

    @property
    def down(self) -> int:
        return _TILE_ROWS // FRAGMENT

    @property
    def batch(self) -> int:
        return self._form.batch

    @property
    def batch_type(self) -> str:
        """The arguments of a `WideTile`."""
        return f"{self.precision.type}, {self.across}, {self.batch}"

    @property
    def batch_bytes(self) -> int:
        return self.batch * strip_bytes(self.precision, self.across)

    def batches(self, depth: int) -> int:
        return ceil_div(fragments_in(depth), self.batch)

    @property
    def problem(self) -> tuple[str, int]:
        """Its type and its shared bytes."""
        if not self.streamed:
            return f"WideGemm<{self.batch_type}>", 2 * self.batch_bytes
        slots = self._form.slots
        return f"StreamedGemm<{self.batch_type}, {slots}, {self._form.ahead}>", ring_bytes(slots, self.batch_bytes)

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        left, right = (columns, rows) if self.transposed else (rows, columns)
        return ceil_div(left, _TILE_ROWS), ceil_div(right, FRAGMENT * self.across)


class Sizes(NamedTuple):
    """Of a [rows, depth] by [depth, columns] product."""

    rows: int
    columns: int
    depth: int


def layer_tiling(gpu: Gpu, precision: Precision, sizes: Sizes, weights: int) -> WideTiling | None:
    """The columns' fragments come from so many `weights` in turn.

    With few rows, cuBLAS is near the limit of the memory, except in float32.
    """
    turns = precision.is_split and weights == 1
    if not has_warpgroups(gpu) or precision.type not in _STREAMED or sizes.depth < _LEAST_DEPTH:
        return None
    if sizes.columns < 2 * _TILE_ROWS or sizes.rows < (_LEAST_LAYER_ROWS if turns else 2 * _TILE_ROWS):
        return None
    precision = _as_exact_as_cublas(precision, sizes) if min(sizes.columns, sizes.depth) >= _WIDE else precision
    kinds = tuple(WideTiling(precision, True, weights, 1, transposed) for transposed in (False, True)[: 1 + turns])
    return _fastest(kinds, sizes, gpu.multiprocessors, gpu.multiprocessors if precision.is_split else 1, joins=True)


def weight_grad_tiling(
    gpu: Gpu, precision: Precision, sizes: Sizes, multiprocessors: int, most_splits: int
) -> WideTiling | None:
    if not has_warpgroups(gpu):
        return None
    width = min(sizes.rows, sizes.columns)
    if precision.is_split and width >= _WIDE and sizes.depth >= _TILE_ROWS:
        kind = WideTiling(_as_exact_as_cublas(precision, sizes), True, 1, 1, sizes.columns > sizes.rows)
    elif precision.type in _STAGED and sizes.depth >= _LEAST_DEPTH and width >= _TILE_ROWS * (1 + (most_splits == 1)):
        kind = WideTiling(precision, False, 1, 1)
    else:
        return None
    return _fastest((kind,), sizes, multiprocessors, most_splits, joins=False)


def _as_exact_as_cublas(precision: Precision, sizes: Sizes) -> Precision:
    """In short sums, and in small products, whose sums it cuts short, its error is under half of our coarser one."""
    has_short_sums = sizes.depth < _SHORT_DEPTH or math.prod(sizes) < _FEW_PRODUCTS
    return FINE_FLOAT32 if precision.is_split and has_short_sums else precision


@functools.lru_cache(maxsize=1024)
def _fastest(
    kinds: tuple[WideTiling, ...], sizes: Sizes, multiprocessors: int, most_splits: int, joins: bool
) -> WideTiling | None:
    """Like one of the `kinds`, and a multiple of it across, if that keeps the multiprocessors busy."""

    def blocks(x: WideTiling) -> int:
        down, across = x.grid(sizes.rows, sizes.columns)
        return down * across * x.splits

    def cast_fragments(x: WideTiling) -> int:
        return fragments_in(sizes.rows if x.transposed else sizes.columns)

    def time(x: WideTiling) -> tuple[float, int]:
        terms, waves = fragments_in(sizes.depth), ceil_div(blocks(x), multiprocessors)
        products = waves * (terms / x.splits * (x._form.left + x.across) + _ENDS)
        adding = _JOINED * x.splits * waves if joins else _ADDED * blocks(x) / multiprocessors
        return products + adding * (x.splits > 1) + _CAST * cast_fragments(x) * terms * x.streamed, blocks(x)

    found = []
    for kind in kinds:
        widest = min(kind._form.most_across, cast_fragments(kind))
        found += [kind._replace(across=n) for n in range(widest // 2 + 1, widest + 1) if n % kind.across == 0]
    most_splits = min(most_splits, sizes.depth // _LEAST_SPLIT_DEPTH)
    # The parts of a sum take memory, and so there are no more than for two waves of thread blocks.
    limits = {x: min(most_splits, (1 + x.streamed) * multiprocessors // blocks(x)) for x in found}
    best = min([*found, *(x._replace(splits=n) for x in found for n in range(2, limits[x] + 1))], key=time)
    return best if 2 * blocks(best) > multiprocessors else None
