"""The tiling of the GEMMs in cuda_kernels/gemm/wide.cuh and streamed.cuh, and the instructions that they are given."""

from typing import NamedTuple

from fusion_backend.pattern import Config, Gpu

from ..common.sizes import FRAGMENT, ceil_div, fragments_in
from .precision import Precision

_ARCHITECTURE = 90
_TILE_ROWS = 8 * FRAGMENT
_PLANE_BYTES = 512
_LEAST_DEPTH, _LEAST_SPLIT_DEPTH = 256, 512  # of a thread block's sum, below which its start and end take too long
_LEFT_FRAGMENTS = 8  # that a tile reads for each fragment of terms, beside one for each of its columns
_SLOTS = 4
_BARRIER_BYTES = 8

INCLUDE = '#include "gemm/streamed.cuh"'


class _Form(NamedTuple):
    """Larger numbers would spill."""

    planes: tuple[str, ...]  # their types
    most_across: int  # fragments in a tile's row
    batch: int  # fragments of terms
    ahead: int  # batches of the left factor that are on their way, beside weights that are cast already


_FORMS = {
    "Split<__nv_bfloat16>": _Form(("bf16", "bf16", "tf32", "tf32"), 9, 2, 2),
    "Tf32": _Form(("tf32", "tf32"), 13, 2, 3),
    "__half": _Form(("f16",), 13, 4, 2),
    "__nv_bfloat16": _Form(("bf16",), 13, 4, 2),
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
        """The arguments of a `RightBatch`."""
        return f"{self.precision.type}, {self.across}, {self.batch}"

    @property
    def batch_bytes(self) -> int:
        return self.batch * len(self._form.planes) * self.across * _PLANE_BYTES

    def batches(self, depth: int) -> int:
        return ceil_div(fragments_in(depth), self.batch)

    def problem(self, streamed: bool) -> tuple[str, int]:
        """Its type and its shared bytes."""
        arguments = f"{self.batch_type}, Multiply{self.across}"
        if streamed:
            shared_bytes = _SLOTS * (self.batch_bytes + 2 * _BARRIER_BYTES)
            return f"StreamedGemm<{arguments}, {_SLOTS}, {self._form.ahead}>", shared_bytes
        return f"WideGemm<{arguments}>", 2 * self.batch_bytes

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        return ceil_div(rows, _TILE_ROWS), ceil_div(columns, FRAGMENT * self.across)

    def instructions(self) -> str:
        sums = [
            f'"+f"(c.at[0][{n}].at[{h}][{j + i}])'
            for n in range(self.across)
            for j in (0, 1)
            for h in (0, 1)
            for i in (0, 2)
        ]
        left = [f'"r"(a.words[{h}][{j}])' for j in (0, 1) for h in (0, 1)]
        count, lines = len(sums), []
        registers = [", ".join(f"%{i}" for i in each) for each in (range(count), range(count, count + 4))]
        for plane, name in enumerate(self._form.planes):
            shape, options = ("k8", "1, 1") if name == "tf32" else ("k16", "1, 1, 0")
            lines += [
                f'if (plane == {plane}) asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 5}, 0; "',
                f'  "wgmma.mma_async.sync.aligned.m64n{FRAGMENT * self.across}{shape}.f32.{name}.{name} "',
                f'  "{{{registers[0]}}}, {{{registers[1]}}}, %{count + 4}, p, {options}; }}"',
                f'  : {", ".join(sums)} : {", ".join(left)}, "l"(b), "r"(adds));',
            ]
        parameters = f"int plane, Tile<float, 1, {self.across}>& c, const Plane& a, unsigned long long b, int adds"
        config = Config()
        config.write(INCLUDE)
        with config.struct(f"Multiply{self.across}"):
            config.function(f"static void multiply({parameters})", lines)
        return str(config)


def wide_tiling(
    gpu: Gpu, precision: Precision, rows: int, columns: int, depth: int, multiprocessors: int, most_splits: int
) -> WideTiling | None:
    """For a [rows, depth] by [depth, columns] product, if that is large enough to keep the multiprocessors busy."""
    if gpu.architecture != _ARCHITECTURE or precision.type not in _FORMS:
        return None
    if min(rows, columns) < 2 * _TILE_ROWS or depth < _LEAST_DEPTH:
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
