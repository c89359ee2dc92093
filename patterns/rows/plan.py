"""Lists the launches of a program. Narrow steps share a chain kernel, and everything else is in a grouped GEMM."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, repeat, tee
from typing import Any

from torch import Tensor

from fusion_backend.pattern import Gpu, Launch, RowProgram, Value
from fusion_backend.rows.ops import SOURCES, TOTALS, broadcast

from ..common.sizes import FRAGMENT, ceil_div, fragments_in
from ..common.tensors import scratch
from . import choices, epilogue
from .casts import CastLaunch, Casts
from .chain import Chain, ChainKernel, fitting
from .code_size import shortened
from .ensemble import Ensemble
from .grouped_gemm import GroupedGemm
from .groups import Group, grouped
from .layout import Layout
from .policy import sums_apart
from .precision import PLAIN_FLOAT32, Precision, choose_precision
from .sinks import REDUCTIONS, RowFold, RowSum, Sink
from .steps import MAX_WIDTH, Body, Step, WeightGrad, lower
from .weight_grads import CHUNK_ROWS, GradProblems, WeightGrads, adding_up, zeroing

WEIGHTS_PER_LAUNCH = 24_000  # that one multiprocessor reads in the time that a small launch takes
_MAX_CHUNKS = 8


class _TooLarge(Exception):
    """A chain has more values alive at once than shared memory holds."""


def launches(
    gpu: Gpu,
    program: RowProgram,
    inputs: Sequence[Tensor],
    sizes: Sequence[int],
    outputs: Sequence[Tensor],
    typical: int | None = None,
) -> list[Launch]:
    """Maps of scalars and vectors come first, or last if they read sums.

    With a `typical` number of rows, that decides the kernels, and the real one only their grids and arguments.
    """
    body, rows, ensemble = lower(program), sizes[0], Ensemble(program.ensemble)
    given = zip((*program.inputs, *program.outputs), (*inputs, *outputs), strict=True)
    known: dict[Value, Any] = {x: ensemble.first(tensor, len(x.shape)) for x, tensor in given}
    first, last, sinks, parts = list[Launch](), list[Launch](), list[Sink](), dict[Value, int]()
    kinds = {each.result: each.get("kind", "sum") for each in program.instructions if each.op in TOTALS}
    for each in program.instructions:
        y, operands = each.result, list[Any](map(known.get, each.operands))
        if each.op in ("map", "lookup"):
            results = [known.setdefault(x, scratch(*x.sized(rows), dtype=x.dtype)) for x in each.results]
            if not y.is_matrix:
                results = [ensemble.first(x, x.dim()) for x in results]
                its = list(map(kinds.get, each.operands))
                most = max(map(parts.get, each.operands, repeat(0)), default=0)
                (last if any(its) else first).append(epilogue.launch(each.expression, operands, its, results, most))
        elif each.op == "sum":
            (x,), kept, count = each.operands, RowSum.kept_by(y), program.ensemble or 1
            stack = scratch(count, *RowSum.shape(kept, rows, x.width))
            sinks.append(RowSum(x, kept, ensemble.first(stack, stack.dim() - 1)))
            known[y], parts[y] = stack.flatten(0, 1), count * RowSum.shape(kept, typical or rows, x.width)[-1]
        elif each.op == "fold":
            parts[y] = fragments_in(each.operands[0].width)
            known[y] = scratch(rows, parts[y])
            sinks.append(RowFold(each.operands[0], kinds[y], known[y]))
        elif each.op in REDUCTIONS:
            reduction = REDUCTIONS[each.op](each, operands, known[y])
            sinks, first, last = sinks + reduction.sinks, first + reduction.before, last + reduction.after
        elif each.op == "broadcast":
            known[y] = broadcast(each, known[each.operands[0]], rows)
        elif each.op in SOURCES:
            known[y] = operands[0] if operands else sizes[each.get("index")]
    values = {x.number: tensor for x, tensor in known.items() if isinstance(tensor, Tensor)}
    weight_grads = [(each, known[x]) for x, uses in body.weight_grads.items() for each in uses]
    found = _body(ensemble.share_of(gpu), body, rows, typical, values, weight_grads, sinks)
    return [*first, *ensemble.launches(gpu, found), *last]


def _body(
    gpu: Gpu,
    body: Body,
    rows: int,
    typical: int | None,
    values: Mapping[int, Tensor],
    weight_grads: WeightGrads,
    sinks: Sequence[Sink],
) -> list[Launch]:
    precision = choose_precision(body, values, typical or rows, choices.has_few_rows(gpu, typical or rows))
    if rows == 0:
        return zeroing(gpu, precision, weight_grads)
    chained = _chained(gpu, body, values, typical or rows)
    is_one_chain = chained and len(chained) == len(body.steps)
    shapes = tuple((len(result), result.shape[1]) for grad, result in weight_grads if grad.right)
    if weight_grads and is_one_chain and not sums_apart(gpu, typical or rows, chained, shapes):
        chain = Chain(precision, rows, typical, chained, values, body.outputs, weight_grads, sinks)
        if found := _summing_on_chip(gpu, chain):
            return found
    try:
        return _Schedule(gpu, body, rows, typical, precision, values, weight_grads, sinks, chained).launches()
    except _TooLarge:
        return _Schedule(gpu, body, rows, typical, precision, values, weight_grads, sinks, []).launches()


def _chained(gpu: Gpu, body: Body, values: Mapping[int, Tensor], rows: int) -> list[Step]:
    """The steps for the chain kernel. It gives a tile of rows to one multiprocessor, where a GEMM can use all."""
    few_rows = choices.has_few_rows(gpu, rows)
    weights = {product.weight for step in body.steps for product in step.products}
    # In a chain, warps that split the columns each read all of the first layer's input.
    splits_columns = not body.weight_grads and all(step.width > 4 * FRAGMENT for step in body.steps)
    is_plain = not any(step.mixes_columns or step.lookup for step in body.steps)
    if len(weights) <= 1 and (few_rows or splits_columns) and is_plain:
        return []

    sizes = [step.width * sum(values[product.value].shape[1] for product in step.products) for step in body.steps]
    if rows <= FRAGMENT and sum(sizes) > WEIGHTS_PER_LAUNCH * len(sizes):
        return []

    def suits(step: Step) -> bool:
        deep = sum(values[product.value].shape[1] for product in step.products) > 2 * MAX_WIDTH
        return step.width <= MAX_WIDTH and not (deep and few_rows)

    suited = list(filter(suits, body.steps))
    return [] if len(suited) > 1 and len(grouped(suited, values)) == 1 else suited


def _without_tensor_cores(gpu: Gpu, chain: Chain, layouts: Iterable[Layout]) -> ChainKernel | None:
    """Where those are slow, the plain cores win if each weight that a warp reads serves two fragments of rows."""
    if not (gpu.slow_tensor_cores and chain.precision.is_split):
        return None
    suited = (x for x in layouts if x.resident and x.row_fragments > 1)
    return fitting(gpu, replace(chain, precision=PLAIN_FLOAT32), suited)


def _summing_on_chip(gpu: Gpu, chain: Chain) -> list[Launch]:
    """Launches in which no gradient of a layer reaches global memory, or none if the weights are too large."""
    layouts = choices.accumulating_layouts(gpu, chain.precision, chain.typical or chain.rows, chain.steps)
    if kernel := fitting(gpu, chain, layouts):
        return [*kernel.launches(), *adding_up(gpu, chain.precision, kernel.partials)]
    return []


class _Schedule:
    """Runs a program in stages of a chain and a grouped GEMM, which hand on their values through global memory.

    With many rows, those values would take as much memory again as the saved activations. So the rows pass in chunks.
    """

    def __init__(
        self,
        gpu: Gpu,
        body: Body,
        rows: int,
        typical: int | None,
        precision: Precision,
        values: Mapping[int, Tensor],
        weight_grads: WeightGrads,
        sinks: Sequence[Sink],
        chained: Sequence[Step],
    ) -> None:
        self._gpu, self._body, self._values, self._weight_grads = gpu, body, values, weight_grads
        self._rows, self._typical = rows, typical
        self._precision, self._sinks, self._chained = precision, sinks, chained
        self._weight_casts = CastLaunch(gpu, precision, typical)

        self._groups: list[list[Step]] = []
        self._stages: dict[int, int] = {}  # in which each value is computed
        on_chip: set[int] = set()
        for joins, run in groupby(body.steps, chained.__contains__):
            for steps in ([step] for step in run) if joins else grouped(list(run), values):
                reads, results = [x for s in steps for x in s.reads], [x for s in steps for x in s.results]
                stages = (self._stages[x] + (not (joins and x in on_chip)) for x in reads if x in self._stages)
                self._stages |= dict.fromkeys(results, max(stages, default=0))
                if joins:
                    on_chip.update(results)
                else:
                    self._groups.append(steps)
        self._delay_light_steps()

        self._stored = {*body.outputs, *(x for grad, _ in weight_grads for x in grad.values)}
        for step in body.steps:
            stage = self._stages[step.results[0]]
            self._stored.update(x for x in step.reads if self._stages.get(x) != stage)

        tables = (x for step in body.steps for x, _ in step.repeats)
        read = self._stored.union(*(step.reads for step in body.steps)).difference(tables)
        self._by_rows = {x for x in read if values[x].dim() == 2 and len(values[x]) == self._rows}
        handed_on = self._stored.intersection(self._stages).difference(body.outputs)
        chunks = min(_MAX_CHUNKS, self._rows // CHUNK_ROWS, len(handed_on)) or 1
        if any(product.weight in self._by_rows for step in body.steps for product in step.products):
            chunks = 1
        self._chunk_rows = min(self._rows, FRAGMENT * fragments_in(ceil_div(self._rows, chunks)))
        self._buffers = {x: scratch(self._chunk_rows, values[x].shape[1], dtype=values[x].dtype) for x in handed_on}
        lefts = dict.fromkeys(grad.left for grad, _ in weight_grads)
        exact = [x for x in lefts if not precision.is_half or values[x].itemsize == 2]
        self._grads = GradProblems(weight_grads, exact, ceil_div(rows, self._chunk_rows), self._chunk_rows, typical)

    def _delay_light_steps(self) -> None:
        """If the first stage's chain has no product, its steps join later ones where they can, to spare a launch."""
        stages, steps = self._stages, self._body.steps
        chains = {stages[step.results[0]] for step in self._chained if step.products or stages[step.results[0]]}
        for step in [x for x in reversed(self._chained) if 0 not in chains and stages[x.results[0]] == 0]:
            readers = (x for x in steps if not {*x.reads}.isdisjoint(step.results))
            last = min((stages[x.results[0]] - (x not in self._chained) for x in readers), default=len(steps))
            stages |= dict.fromkeys(step.results, max((x for x in chains if x <= last), default=0))

    def launches(self) -> list[Launch]:
        found = []
        for chunk, start in enumerate(range(0, self._rows, self._chunk_rows)):
            rows = min(self._chunk_rows, self._rows - start)
            for stage in range(max(self._stages.values(), default=0) + 2):
                found += self._stage(stage, chunk, slice(start, start + rows))
        sums = adding_up(self._gpu, self._precision, self._grads.partials.values())
        return self._weight_casts.launches() + found + sums

    def _stage(self, stage: int, chunk: int, span: slice) -> list[Launch]:
        gpu, body, rows = self._gpu, self._body, span.stop - span.start
        steps = [step for step in body.steps if self._stages[step.results[0]] == stage]
        values = {x: tensor[span] if x in self._by_rows else tensor for x, tensor in self._values.items()}
        values |= {x: buffer[:rows] for x, buffer in self._buffers.items()}
        sinks = [x for x in self._sinks if self._stages[x.value.number] == stage]

        found = []
        if chained := [step for step in steps if step in self._chained]:
            parts = chained, values, self._stored, (), sinks, span.start
            found += self._chain(Chain(self._precision, rows, self._typical, *parts))
        casts = Casts(self._weight_casts, CastLaunch(gpu, self._precision, self._typical))
        gemm = GroupedGemm(gpu, self._precision, self._typical, casts)
        due = (Group(rows, x, values, self._stored, sinks, span.start) for x in self._groups if x[0] in steps)
        # A streamed layer has many short thread blocks, which follow the others. The rest share the multiprocessors.
        groups = {x: 0 if gemm.streamed_tiling(x) else sum(_work(step, values) for step in x.steps) for x in due}
        # Weight gradients wait for the last stage in which there is anything to do, and so share one launch.
        last = max((self._stages.get(x, -1) + 1 for t, _ in self._weight_grads for x in t.values), default=0)
        weight_grads = self._grads.own if stage == last else {}
        work = sum(groups.values()) + sum(_work(grad, values) for grad in weight_grads.values())

        def share(part: int) -> int:
            return max(1, gpu.multiprocessors * part // work) if part else gpu.multiprocessors

        for i, grad in weight_grads.items():
            self._grads.add(gemm, i, chunk, values, share(_work(grad, values)))
        for group, part in groups.items():
            gemm.steps(group, share(part))
        return found + casts.rows.launches() + gemm.launches()

    def _chain(self, chain: Chain) -> list[Launch]:
        gpu, rows = self._gpu, self._typical or self._chunk_rows
        given = gpu, chain.precision, rows, chain.steps
        layouts = [*choices.warpgroup_layouts(*given), *choices.plain_layouts(*given)]
        plain, others = tee(shortened(x, chain.precision, chain.steps) for x in layouts)  # as far as they are tried
        if kernel := _without_tensor_cores(gpu, chain, plain) or fitting(gpu, chain, others):
            return kernel.launches()
        raise _TooLarge


def _work(problem: Step | WeightGrad, values: Mapping[int, Tensor]) -> int:
    """A measure of the time for each fragment of rows. Reading a fragment takes as long as a few products."""
    if isinstance(problem, Step):
        width, pieces = problem.width, problem.whole_rows
    else:
        width, pieces = values[problem.left].shape[1], problem.right
    sizes = [(fragments_in(width), fragments_in(values[x].shape[1])) for x in pieces]
    return sum(m * n + 4 * (m + n) for m, n in sizes)
