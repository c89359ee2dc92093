"""The tiling of the GEMMs in cuda_kernels/gemm/wide.cuh and streamed.cuh."""

from typing import NamedTuple

from fusion_backend.pattern import Gpu

from ..common.sizes import FRAGMENT, ceil_div, fragments_in
from .precision import Precision
from .warpgroup import has_warpgroups, ring_bytes, strip_bytes

_TILE_ROWS = 8 * FRAGMENT
_LEAST_DEPTH, _LEAST_SPLIT_DEPTH = 256, 512  # of a thread block's sum, below which its start and end take too long
_LEFT_FRAGMENTS = 8  # that a tile reads for each fragment of terms, beside one for each of its columns
_SLOTS = 4

INCLUDE = '#include "gemm/streamed.cuh"'


class _Form(NamedTuple):
    """Larger numbers would spill."""

    most_across: int  # fragments in a tile's row
    batch: int  # fragments of terms
    ahead: int  # batches of the left factor that are on their way, beside weights that are cast already


_FORMS = {
    "Split<__nv_bfloat16>": _Form(9, 2, 2),
    "Tf32": _Form(13, 2, 3),
    "__half": _Form(13, 4, 2),
    "__nv_bfloat16": _Form(13, 4, 2),
}


class WideTiling(NamedTuple):
    precision: Precision
    across: int
    splits: int

    @property
    def _form(self) -> _Form:
        return _FORMS[self.precision.type]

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

    def problem(self, streamed: bool) -> tuple[str, int]:
        """Its type and its shared bytes."""
        if streamed:
            kind = f"StreamedGemm<{self.batch_type}, {_SLOTS}, {self._form.ahead}>"
            return kind, ring_bytes(_SLOTS, self.batch_bytes)
        return f"WideGemm<{self.batch_type}>", 2 * self.batch_bytes

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        return ceil_div(rows, _TILE_ROWS), ceil_div(columns, FRAGMENT * self.across)


def wide_tiling(
    gpu: Gpu, precision: Precision, rows: int, columns: int, depth: int, multiprocessors: int, most_splits: int
) -> WideTiling | None:
    """For a [rows, depth] by [depth, columns] product, if that is large enough to keep the multiprocessors busy."""
    if not has_warpgroups(gpu) or precision.type not in _FORMS:
        return None
    if min(rows, columns) < (_TILE_ROWS if most_splits > 1 else 2 * _TILE_ROWS) or depth < _LEAST_DEPTH:
        return None

    def tiling(across: int) -> tuple[float, int, WideTiling]:
        down, count = WideTiling(precision, across, 1).grid(rows, columns)
        splits = max(1, min(most_splits, multiprocessors // (down * count), depth // _LEAST_SPLIT_DEPTH))
        blocks = down * count * splits
        time = ceil_div(blocks, multiprocessors) * (_LEFT_FRAGMENTS + across) / splits
        return time, blocks, WideTiling(precision, across, splits)

    widest = min(_FORMS[precision.type].most_across, fragments_in(columns))
    _, blocks, best = min(map(tiling, range(widest // 2 + 1, widest + 1)))
    return best if 2 * blocks > multiprocessors else None
