"""Writes the products of a grouped GEMM: cuda_kernels/gemm/grouped.cuh has the kinds of problem."""

from collections.abc import Sequence

from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Gpu

from ..common.sizes import FRAGMENT, ceil_div, fragments_in
from ..common.tensors import scratch
from .casts import CastFactor, Casts, Factor
from .gemm_epilogue import Epilogue, epilogue_of
from .groups import Group
from .precision import Precision
from .problems import Problems, packed_neighbours
from .steps import Step
from .tiling import Tiling, choose_tiling
from .warpgroup import instructions
from .wide import Sizes, WideTiling, layer_tiling, weight_grad_tiling
from .work import tiled_block, wide_block


class GroupedGemm(Problems):
    """On Hopper, large products use its own instructions, and most have a factor that goes through the `casts`."""

    def __init__(self, gpu: Gpu, precision: Precision, typical: int | None, casts: Casts) -> None:
        super().__init__(gpu, precision, typical)
        self._casts = casts

    def weight_grad_tilings(
        self, rows: int, columns: tuple[int, ...], depth: int, itemsize: int, multiprocessors: int, most_splits: int
    ) -> list[Tiling | WideTiling]:
        """One for each product that `choose_tiling` describes. All have the same number of splits."""
        precision, widest = self._precision, max(columns)
        wide = weight_grad_tiling(self._gpu, precision, Sizes(rows, widest, depth), multiprocessors, most_splits)
        if not wide:
            sizes = rows, columns, depth, itemsize, multiprocessors, most_splits
            return [choose_tiling(precision, *sizes, by_columns=precision.is_half)] * len(columns)
        part, share = ceil_div(depth, wide.splits), ceil_div(multiprocessors, wide.splits)
        return [
            wide
            if n == widest
            else choose_tiling(precision, rows, (n,), part, itemsize, share, 1)._replace(splits=wide.splits)
            for n in columns
        ]

    def streamed_tiling(self, group: Group) -> WideTiling | None:
        sizes = _sizes(group)._replace(rows=self._typical or group.rows)
        return layer_tiling(self._gpu, self._precision, sizes, len(_layers(group)))

    def steps(self, group: Group, multiprocessors: int) -> None:
        values, layers, sizes = group.values, _layers(group), _sizes(group)
        rows = [Factor([values[x.value]], batch=0) for x in layers[0].products]
        each_term = zip(*(step.products for step in layers), strict=True)
        weights = [Factor([x.factor(values[x.weight]) for x in products]) for products in each_term]
        if wide := self.streamed_tiling(group):
            return self._streamed_layers(wide, group, rows, weights)
        itemsize = max((x.itemsize for term in (*rows, *weights) for x in term.matrices), default=4)
        precision = finer if (finer := self._precision.of(layers[0])).is_split else self._precision
        tuned = self._typical or group.rows, (sizes.columns,), sizes.depth, itemsize, multiprocessors, 1
        tiling = choose_tiling(precision, *tuned, len(layers))
        factors = [(a.printed(self.source), self._factor(b, tiling)) for a, b in zip(rows, weights, strict=True)]
        self._tiled(precision, tiling, sizes, factors, itemsize, epilogue_of(self.source, group, layers), len(layers))

    def outer_product(
        self, left: Tensor, right: Tensor, result: Tensor, tiling: Tiling | WideTiling, stride: int, sums: Tensor | None
    ) -> None:
        """`result = left.T @ right`. Each of the tiling's splits writes a part of it, `stride` after the one before.

        It also writes its part of `left.sum(0)` to a row of the contiguous `sums`.
        """
        source, sizes = self.source, Sizes(len(result), result.shape[1], len(left))
        a, b = Factor([left.T], batch=1), Factor([right.T], batch=1)
        if isinstance(tiling, WideTiling) and tiling.transposed:
            if sums is not None:
                self._casts.rows.sum_rows(left, sums, ceil_div(self._typical or len(left), len(sums)))
            a, b, result, sums = b, a, result.T, None
        store = f"{source.matrix(result)}.shifted(i64(gemm.split) * {stride}).store(m, n, y[0]);"
        epilogue = Epilogue({}, [store])
        if sums is not None:
            column = f"{source.matrix(sums[:1].T)}.shifted(i64(gemm.split) * {len(result)})"
            epilogue = epilogue._replace(last=[f"gemm.store_left_sums({column});"])
        if isinstance(tiling, Tiling):
            factors, itemsize = (self._factor(a, tiling), self._factor(b, tiling)), max(left.itemsize, right.itemsize)
            return self._tiled(self._precision, tiling, sizes, [factors], itemsize, epilogue, tuned=self._typical)
        _, across = tiling.grid(sizes.rows, sizes.columns)
        cast = self._casts.rows.cast([b], tiling, across) if tiling.streamed else None
        factors_printed = ", ".join(x.printed(source) for x in ([a] if cast else [a, b]))
        lines = [f"gemm.multiply_add({factors_printed});", *epilogue.of_wide_tile("finish"), *epilogue.last]
        self._wide(tiling, sizes, cast, lines, (), tuned=self._typical)

    def _factor(self, term: Factor, tiling: Tiling) -> str:
        matrix, (x, *others) = term.printed(self.source), term.matrices
        pack = packed_neighbours(x, len(x), x.stride(1))
        if tiling.shares == 1 and self._precision.is_half and not others and x.stride(0) == 1 and pack > 1:
            return f"by_columns<{CUDA_TYPES[x.dtype]}, {pack}>({matrix})"
        return matrix

    def _streamed_layers(self, tiling: WideTiling, group: Group, rows: list[Factor], weights: list[Factor]) -> None:
        source, layers, sizes = self.source, _layers(group), _sizes(group)
        down, across = tiling.grid(sizes.rows, sizes.columns)
        if tiling.transposed:
            left, right, earlier, finish = weights, rows, self._casts.rows, "finish_transposed"
        else:
            left, right, earlier, finish = rows, weights, self._casts.weights, f"finish<{len(layers)}>"
        cast = earlier.cast(right, tiling, across)
        lines = [f"gemm.multiply_add({term.printed(source)});" for term in left]
        if tiling.splits > 1:
            parts = scratch(down * across * tiling.splits, tiling.down * tiling.across * FRAGMENT**2)
            memory = source.pointer(parts, "float"), source.pointer(earlier.counters(down * across), "unsigned")
            lines.append(f"if (!gemm.join_splits({', '.join(memory)}, {source.number(tiling.splits)})) return;")
        lines += epilogue_of(source, group, layers).of_wide_tile(finish)
        self._wide(tiling, sizes._replace(depth=cast.batches * tiling.batch * FRAGMENT), cast, lines, group.steps)

    def _wide(
        self,
        tiling: WideTiling,
        sizes: Sizes,
        cast: CastFactor | None,
        lines: Sequence[str],
        epilogue: Sequence[Step],
        tuned: int | None = None,
    ) -> None:
        source, (kind, shared_bytes), (down, across) = self.source, tiling.problem, tiling.grid(*sizes[:2])
        splits = self._splits(tiling)
        rest = (splits, cast.printed(source)) if cast else (source.number(across), splits)
        lines = [f"{kind} gemm(block, {source.number(down)}, {', '.join(rest)});", *lines]
        self.use_warpgroups(*instructions(tiling.precision, tiling.across))
        duration = tiling.across * ceil_div(tuned or sizes.depth, tiling.splits)
        self.add(
            down * across * tiling.splits, lines, shared_bytes, wide_block(tiling, sizes.depth, epilogue), duration
        )

    def _tiled(
        self,
        precision: Precision,
        tiling: Tiling,
        sizes: Sizes,
        factors: Sequence[tuple[str, str]],
        itemsize: int,
        epilogue: Epilogue,
        weights: int = 1,
        tuned: int | None = None,
    ) -> None:
        """A `tuned` depth decides the order of the problems, so that the kernel is the same for any real one."""
        down, across = tiling.grid(sizes.rows, sizes.columns)
        kind = f"Gemm<{', '.join(map(str, [precision.type, *tiling[:-1]]))}>"
        lines = [
            f"{kind} gemm(block, {across}, {self._splits(tiling)});",
            *(f"gemm.multiply_add({a}, {b});" for a, b in factors),
            *epilogue.of_product(weights),
            *epilogue.last,
        ]
        duration = tiling.down * tiling.across * ceil_div(tuned or sizes.depth, tiling.splits * tiling.shares)
        block = tiled_block(precision, tiling, sizes.depth, itemsize, epilogue.steps)
        self.add(down * across * tiling.splits, lines, tiling.shared_bytes(precision), block, duration)

    def _splits(self, tiling: Tiling | WideTiling) -> str:
        return self.source.number(tiling.splits) if tiling.splits > 1 else "1"


def _layers(group: Group) -> list[Step]:
    return [step for step in group.steps if step.products] or [group.steps[0]]


def _sizes(group: Group) -> Sizes:
    first, count = group.steps[0], len(_layers(group))
    depth = sum(group.values[product.value].shape[1] for product in first.products)
    return Sizes(group.rows, first.width if count == 1 else count * fragments_in(first.width) * FRAGMENT, depth)
