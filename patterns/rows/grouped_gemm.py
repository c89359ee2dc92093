"""Writes the launches of a grouped GEMM: cuda_kernels/gemm/grouped.cuh has the kinds of problem."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Config, Gpu, Launch

from ..common.config import indented
from ..common.sizes import FRAGMENT, WARP, ceil_div, fragments_in, power_of_two
from ..common.tensors import scratch
from .groups import Group
from .precision import Precision
from .source import Fields, Source
from .steps import Factors, Step
from .tiling import WARPS, Tiling, choose_tiling
from .warpgroup import instructions
from .wide import INCLUDE, WideTiling, wide_tiling
from .work import Block, gemm_work, tiled_block, waiting_block, wide_block

_THREADS = WARPS * WARP
_PACKET_BYTES, _LINE_BYTES = 16, 128
_ROWS_AHEAD = 8
_SHORT_LANES, _STRIDED_LANES = 16, 4  # along a row whose packets are short, or whose elements lie apart


@dataclass(frozen=True)
class _Problem:
    fields: Fields
    blocks: int
    lines: tuple[str, ...]
    shared_bytes: int
    block: Block
    duration: int  # of one thread block, in no unit


class _Epilogue(NamedTuple):
    operands: Mapping[str, str]  # the name of each fragment that it loads, and the matrix
    lines: Sequence[str]
    steps: Sequence[Step] = ()
    last: Sequence[str] = ()  # the lines after those for each fragment

    def _parts(self) -> tuple[list[str], list[str]]:
        """All loads come first, since the compiler would not move one in front of a store."""
        requests = [f"const auto next_{x} = {matrix}.request(m, n);" for x, matrix in self.operands.items()]
        return requests, [*(f"const auto {x} = next_{x}.get();" for x in self.operands), *self.lines]

    def of_product(self, weights: int) -> list[str]:
        requests, body = self._parts()
        return [f"gemm.finish<{weights}>([&](int m, int n, const auto& y) {{", *indented([*requests, *body]), "});"]

    def of_wide_tile(self) -> list[str]:
        (requests, body), captures = self._parts(), "".join(f", next_{x}" for x in self.operands)
        rest = [f"return [&, m, n{captures}](const auto& y) {{", *indented(body), "};"]
        return ["gemm.finish([&](int m, int n) {", *indented([*requests, *rest]), "});"]


class GroupedGemm:
    """Problems that do not depend on one another, for one launch.

    With an `earlier` launch that can cast weights, large products use Hopper's own instructions.
    With a `typical` number of rows, the kernel is tuned for that, and is the same for any real number.
    """

    def __init__(self, gpu: Gpu, precision: Precision, typical: int | None, earlier: GroupedGemm | None = None) -> None:
        self._gpu, self._precision, self._earlier = gpu, precision, earlier
        self._typical, self._source = typical, Source(typical is not None)
        self._problems: list[_Problem] = []
        self._instructions: dict[str, None] = {}
        self._cast: dict[tuple[tuple[Factors, ...], WideTiling], Tensor] = {}

    def _wide(self, *sizes: int) -> WideTiling | None:
        return wide_tiling(self._gpu, self._precision, *sizes) if self._earlier else None

    def weight_grad_tilings(
        self, rows: int, columns: tuple[int, ...], depth: int, itemsize: int, multiprocessors: int, most_splits: int
    ) -> list[Tiling | WideTiling]:
        """One for each product that `choose_tiling` describes. All have the same number of splits."""
        precision, widest = self._precision, max(columns)
        if precision.is_half or not (wide := self._wide(rows, widest, depth, multiprocessors, most_splits)):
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
        first, products = group.steps[0], sum(bool(step.products) for step in group.steps)
        depth = sum(group.values[product.value].shape[1] for product in first.products)
        sizes = self._typical or group.rows, first.width, depth, self._gpu.multiprocessors, 1
        return self._wide(*sizes) if products == 1 else None

    def steps(self, group: Group, multiprocessors: int) -> None:
        source, values, first = self._source, group.values, group.steps[0]
        layers = [step for step in group.steps if step.products] or [first]
        depth = sum(values[product.value].shape[1] for product in first.products)
        if wide := self.streamed_tiling(group):
            return self._streamed(wide, group, layers[0])
        itemsize = max(
            (values[x].itemsize for product in first.products for x in (product.value, product.weight)), default=4
        )
        columns = first.width if len(layers) == 1 else len(layers) * fragments_in(first.width) * FRAGMENT
        sizes = self._typical or group.rows, (columns,), depth, itemsize, multiprocessors, 1
        precision = finer if (finer := self._precision.of(layers[0])).is_split else self._precision
        tiling, factors = choose_tiling(precision, *sizes, len(layers)), []
        for products in zip(*(step.products for step in layers), strict=True):
            weights = [product.factor(values[product.weight]) for product in products]
            if len(weights) == 1:
                right = self._factor(weights[0], tiling)
            else:
                right = f"alternating({', '.join(map(source.matrix, weights))})"
            factors.append((source.matrix(values[products[0].value], batch=0), right))
        epilogue = self._epilogue(group, layers)
        self._product(precision, tiling, group.rows, columns, depth, factors, itemsize, epilogue, len(layers))

    def _factor(self, x: Tensor, tiling: Tiling | WideTiling, batch: int | None = None) -> str:
        matrix = self._source.matrix(x, batch)
        staged = isinstance(tiling, Tiling) and tiling.shares == 1
        pack = _pack(x, len(x), x.stride(1))
        if staged and self._precision.is_half and x.stride(0) == 1 and pack > 1:
            return f"by_columns<{CUDA_TYPES[x.dtype]}, {pack}>({matrix})"
        return matrix

    def _streamed(self, tiling: WideTiling, group: Group, step: Step) -> None:
        assert self._earlier is not None
        source, (down, across) = self._source, tiling.grid(group.rows, step.width)
        cast = self._earlier.cast_weights(step.products, group.values, tiling)
        (kind, shared_bytes), epilogue = tiling.problem(streamed=True), self._epilogue(group, [step])
        self._instructions |= dict.fromkeys([INCLUDE, *instructions(self._precision, tiling.across)])
        lines = [
            f"{kind} gemm(block, {across}, {source.matrix(cast)}.data, {len(cast) // across});",
            *(
                f"gemm.multiply_add({source.matrix(group.values[product.value], batch=0)});"
                for product in step.products
            ),
            *epilogue.of_wide_tile(),
        ]
        depth = len(cast) // across * tiling.batch * FRAGMENT
        block = wide_block(tiling, depth, group.steps, streamed=True)
        self._add(down * across, lines, shared_bytes, block, depth * tiling.across)

    def cast_weights(self, products: tuple[Factors, ...], values: Mapping[int, Tensor], tiling: WideTiling) -> Tensor:
        """Gives the batches that a `StreamedGemm` reads, one in each row."""
        if (products, tiling) not in self._cast:
            weights = [product.factor(values[product.weight]) for product in products]
            counts, (_, across) = [tiling.batches(x.shape[1]) for x in weights], tiling.grid(0, len(weights[0]))
            cast = self._cast[products, tiling] = scratch(across * sum(counts), tiling.batch_bytes // 4)
            self._instructions[INCLUDE] = None
            for x, first, count in zip(weights, accumulate(counts, initial=0), counts, strict=False):
                arguments = f"{self._source.matrix(x)}, {self._source.matrix(cast)}.data, {first}, {sum(counts)}"
                blocks = ceil_div(across * tiling.across * count * tiling.batch, WARPS)
                call = f"cast_weights<{tiling.batch_type}>(block, {arguments});"
                self._add(blocks, [call], 0, waiting_block(1))
        return self._cast[products, tiling]

    def _epilogue(self, group: Group, layers: Sequence[Step]) -> _Epilogue:
        source, width, lines = self._source, group.steps[0].width, []
        streams = dict(draw for step in group.steps for draw in step.draws)
        repeats = dict(repeat for step in group.steps for repeat in step.repeats)

        def by_rows(value: int) -> str:
            if value in streams:
                return source.rng(group.values[value], streams[value], group.first_row)
            if value in repeats:
                return source.repeated(group.values[value], repeats[value], group.span, width)
            return source.matrix(group.values[value].expand(group.rows, width), batch=0)

        born = {x for step in group.steps for x in step.results}
        loaded = dict.fromkeys(x for step in group.steps for x in step.plain_operands if x not in born)
        operands = {f"v{x}": by_rows(x) for x in loaded}
        for i, step in enumerate(group.steps):
            y = f"y[{layers.index(step)}]" if step in layers else "Fragment<float>{}"
            if step.row_op:
                matrices = step.row_op.arguments("m", "n", *map(by_rows, step.row_op_inputs))
                y = f"{step.row_op.function}_fragment<{width}>({matrices})"
            if step.lookup:
                y = f"{step.lookup.reader(source, group.values, group.rows)}.request(m, n).get()"
            names = {x: f"v{x}" for x in step.operands}
            for op in step.column_ops:
                matrices = ", ".join(source.matrix(group.values[x], batch=0) for x in op.sources)
                names[op.result] = f"along_rows_fragment<{width}>({source.column_op(op)}, m, n, {matrices})"
            arguments = [source.function(step.expression), y, *(names[x] for x in step.operands)]
            lines.append(f"const auto r{i} = pointwise({', '.join(arguments)});")
            for k, (x, dtype) in enumerate(zip(step.results, step.dtypes, strict=True)):
                lines.append(f"const auto v{x} = convert<{CUDA_TYPES[dtype]}>(r{i}[{k}]);")
                targets = [by_rows(x)] if x in group.stored else []
                targets += [sink.printed(source, group.span) for sink in group.sinks if sink.value.number == x]
                lines += [f"{target}.store(m, n, v{x});" for target in targets]
        return _Epilogue(operands, lines, group.steps)

    def outer_product(
        self, left: Tensor, right: Tensor, result: Tensor, tiling: Tiling | WideTiling, stride: int, sums: Tensor | None
    ) -> None:
        """`result = left.T @ right`. Each of the tiling's splits writes a part of it, `stride` after the one before.

        It also writes its part of `left.sum(0)` to a row of the contiguous `sums`.
        """
        factors = self._factor(left.T, tiling, batch=1), self._factor(right.T, tiling, batch=1)
        store = f"{self._source.matrix(result)}.shifted(i64(gemm.split) * {stride}).store(m, n, y[0]);"
        epilogue, sizes = _Epilogue({}, [store]), (len(result), result.shape[1], len(left))
        if sums is not None:
            column = f"{self._source.matrix(sums[:1].T)}.shifted(i64(gemm.split) * {len(result)})"
            epilogue = epilogue._replace(last=[f"gemm.store_left_sums({column});"])
        itemsize = max(left.itemsize, right.itemsize)
        self._product(self._precision, tiling, *sizes, [factors], itemsize, epilogue, tuned=self._typical)

    def sum_rows(self, matrix: Tensor, sums: Tensor, own_rows: int) -> None:
        """Sums the rows of `matrix` in as many parts as the contiguous `sums` has rows, of about `own_rows` each."""
        width, splits, own_rows = matrix.shape[1], len(sums), own_rows or 1
        contiguous = matrix.stride(1) == 1
        pack = _pack(matrix, width, matrix.stride(0)) if contiguous else 1
        # Threads take a cache line of a row, or as much more as leaves each of them one round of requests.
        least = min(_LINE_BYTES // (pack * matrix.itemsize), _SHORT_LANES) if contiguous else _STRIDED_LANES
        lanes = max(least, _THREADS // power_of_two(ceil_div(own_rows, _ROWS_AHEAD)))
        lanes = min(lanes, power_of_two(width // pack))
        ahead = min(2 * _ROWS_AHEAD, power_of_two(ceil_div(own_rows * lanes, _THREADS)))
        arguments = self._source.number(splits), self._source.matrix(matrix, batch=0), self._source.matrix(sums[:1])
        call = f"sum_rows<{CUDA_TYPES[matrix.dtype]}, {pack}, {lanes}, {ahead}>(block, {', '.join(arguments)});"
        block = waiting_block(ceil_div(len(matrix) * lanes, splits * _THREADS * ahead))
        self._add(splits * ceil_div(width, lanes * pack), [call], 4 * pack * _THREADS, block)

    def _product(
        self,
        precision: Precision,
        tiling: Tiling | WideTiling,
        rows: int,
        columns: int,
        depth: int,
        factors: Sequence[tuple[str, str]],
        itemsize: int,
        epilogue: _Epilogue,
        weights: int = 1,
        tuned: int | None = None,
    ) -> None:
        """A `tuned` depth decides the order of the problems, so that the kernel is the same for any real one."""
        down, across = tiling.grid(rows, columns)
        if isinstance(tiling, WideTiling):
            self._instructions |= dict.fromkeys([INCLUDE, *instructions(precision, tiling.across)])
            kind, shared_bytes = tiling.problem(streamed=False)
            duration, finish = tiling.across * ceil_div(tuned or depth, tiling.splits), epilogue.of_wide_tile()
            block = wide_block(tiling, depth, epilogue.steps, streamed=False)
        else:
            kind = f"Gemm<{', '.join(map(str, [precision.type, *tiling[:-1]]))}>"
            shared_bytes, finish = tiling.shared_bytes(precision), epilogue.of_product(weights)
            duration = tiling.down * tiling.across * ceil_div(tuned or depth, tiling.splits * tiling.shares)
            block = tiled_block(precision, tiling, depth, itemsize, epilogue.steps)
        lines = [
            f"{kind} gemm(block, {across}, {self._source.number(tiling.splits) if tiling.splits > 1 else 1});",
            *(f"gemm.multiply_add({a}, {b});" for a, b in factors),
            *finish,
            *epilogue.last,
        ]
        self._add(down * across * tiling.splits, lines, shared_bytes, block, duration)

    def _add(self, blocks: int, lines: Sequence[str], shared_bytes: int, block: Block, duration: int = 0) -> None:
        self._problems.append(_Problem(self._source.take_fields(), blocks, tuple(lines), shared_bytes, block, duration))

    def launches(self) -> list[Launch]:
        if not any(problem.blocks for problem in self._problems):
            return []
        # Problems that differ only in their arguments share their code, or it would outgrow the instruction cache.
        kinds = defaultdict[Hashable, list[_Problem]](list)
        for problem in sorted(self._problems, key=lambda problem: -problem.duration):  # short ones then fill the gaps
            kinds[problem.fields.declarations, problem.lines].append(problem)
        problems = [problem for alike in kinds.values() for problem in alike]
        starts = accumulate((problem.blocks for problem in problems[:-1]), initial=0)
        config = self._source.definitions(*starts, *(x for problem in problems for x in problem.fields.arguments))
        config.write(*self._instructions)
        _write_problems(config, list(kinds.values()))
        kernel = config.kernel("gemm/grouped.cu", "linear_jobs", native=bool(self._instructions))
        grid, shared_bytes = sum(x.blocks for x in self._problems), max(x.shared_bytes for x in self._problems)
        work = gemm_work(self._gpu, self._precision, [(x.blocks, x.block) for x in self._problems])
        return [Launch(kernel, (grid,), _THREADS, config.arguments, shared_bytes, work, self._source.checks_index)]


def _write_problems(config: Config, kinds: Sequence[Sequence[_Problem]]) -> None:
    members, body, first = [], [], 0
    for i, (problem, *others) in enumerate(kinds):
        with config.struct(f"Problem{i}"):
            config.write(*problem.fields.declarations)
        members.append(f"Problem{i} kind{i}[{1 + len(others)}];")
        lines = [f"const auto t = problem_at(all.kind{i}, problem - {first});", *problem.lines, "return;"]
        first += 1 + len(others)
        body += [f"if (problem < {first}) {{", *indented(lines), "}"]
    with config.struct("Tensors"):
        config.write(f"i64 starts[{first}];", *members)
    config.function("void run_problem(const Tensors& all, int problem, unsigned block)", body)


def _pack(x: Tensor, *multiples: int) -> int:
    """How many neighbours one instruction can read, if the runs of them begin and end at these multiples."""
    return math.gcd(_PACKET_BYTES // x.itemsize, x.storage_offset(), *multiples)
