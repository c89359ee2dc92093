"""Lowers a row program to what the kernels run: steps of one op and one map, and sums across the rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import Expression, Instruction, RowProgram, Value
from fusion_backend.rows.columns import WIDEST
from fusion_backend.rows.ir import ANY
from fusion_backend.rows.ops import LAZY, SOURCES, TOTALS, TRANSIENT, grad_terms, uses

from ..common.checks import Refusal, why_not_dtypes
from .column_ops import ColumnOp
from .lookups import Lookup
from .sinks import MOST_PARTS, REDUCTIONS, parts_of
from .source import Repeat

MAX_WIDTH = 256  # of the layers of a chain; a single layer may have any

# The ops that need a whole row. Each has a device function `f` in cuda_kernels/rows/chain.cuh, and `f_fragment` in
# cuda_kernels/gemm/grouped.cuh. Those take the op's attributes as floats, and then its operands.
ROW_OPS = {"layer_norm": "normed", "layer_norm_grad": "normed"}
_OTHER_OPS = ("map", "matmul", "matmul_grad", "outer_sum", "broadcast", "lookup", *TOTALS, *SOURCES, *LAZY, *REDUCTIONS)

_IDENTITY = Expression.parse("(y) return y")


class Factors(NamedTuple):
    """`value @ part.T`, or `value @ part` if transposed, where `part = weight[:, start:stop]`."""

    value: int
    weight: int
    start: int
    stop: int
    transposed: bool = False

    def factor(self, weight: Tensor) -> Tensor:
        """The part as [outputs, inputs]."""
        part = weight[:, self.start : self.stop]
        return part.T if self.transposed else part


class RowOp(NamedTuple):
    function: str
    constants: tuple[float, ...]
    values: tuple[int, ...]

    def arguments(self, *others: str) -> str:
        return ", ".join([*(f"float({x!r})" for x in self.constants), *others])


@dataclass(frozen=True)
class Step:
    """`results = expression(row_op or lookup or sum(products), *operands)`, as [rows, width]. Operands broadcast."""

    width: int
    products: tuple[Factors, ...]
    operands: tuple[int, ...]
    expression: Expression
    results: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    row_op: RowOp | None = None
    draws: tuple[tuple[int, int], ...] = ()  # the operands that are random numbers, each with its stream
    repeats: tuple[tuple[int, Repeat], ...] = ()  # those whose rows repeat a table's
    column_ops: tuple[ColumnOp, ...] = ()  # the operands that the step computes itself
    lookup: Lookup | None = None

    @property
    def row_op_inputs(self) -> tuple[int, ...]:
        return self.row_op.values if self.row_op else ()

    @property
    def column_sources(self) -> tuple[int, ...]:
        return tuple(x for op in self.column_ops for x in op.sources)

    @property
    def plain_operands(self) -> tuple[int, ...]:
        return tuple(x for x in self.operands if all(x != op.result for op in self.column_ops))

    @property
    def mixes_columns(self) -> bool:
        """Whether it does so other than by a product."""
        return bool(self.row_op or self.column_ops)

    @property
    def whole_rows(self) -> tuple[int, ...]:
        """The values of which each result needs a whole row."""
        return *self.row_op_inputs, *self.column_sources, *(product.value for product in self.products)

    @property
    def reads(self) -> tuple[int, ...]:
        return *self.whole_rows, *self.plain_operands, *(self.lookup.reads if self.lookup else ())

    def needs_magnitude(self, value: int) -> bool:
        """Whether the expression does more with the value than compare it with zero, as ReLU's derivative does."""
        names = {name for name, x in zip(self.expression.inputs[1:], self.operands, strict=True) if x == value}
        uses = ((function, args) for function, args in self.expression.statements if names.intersection(args))
        compared = all(function in ("lt", "le", "gt", "ge") and "0.0" in args for function, args in uses)
        return not (compared and names.isdisjoint(self.expression.outputs))


@dataclass(frozen=True)
class WeightGrad:
    """A sum over the rows: `left.T @ cat(right, 1)`, or `left.sum(0)` if `right` is empty."""

    left: int
    right: tuple[int, ...]
    most_splits: int | None = None  # among thread blocks, each of which needs memory for a copy of the result

    @property
    def values(self) -> tuple[int, ...]:
        return self.left, *self.right


class Body(NamedTuple):
    """Values are known by their numbers. The sums are by the values that they give."""

    precision: str
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]  # among the results of the steps
    weight_grads: dict[Value, tuple[WeightGrad, ...]]  # one for each use


@functools.lru_cache(maxsize=256)
def lower(program: RowProgram) -> Body:
    """All but the maps of scalars and vectors, which run before and after. Raises a `Refusal` if need be."""
    _check(program)
    definitions = program.definitions()
    stored = (each for each in program.instructions if each.op in ("map", "lookup") and each.result.is_matrix)
    steps = tuple(_step(each, definitions) if each.op == "map" else _lookup(each) for each in stored)
    born = {x: i for i, step in enumerate(steps) for x in step.results}
    # As their factors become known, and a weight's gradient before its bias's.
    outer_sums = sorted(
        program.find("outer_sum"), key=lambda x: (born.get(x.operands[0].number, -1), not x.result.is_matrix)
    )
    weight_grads = {
        x.result: tuple(WeightGrad(use[0].number, _numbers(use[1:]), x.get("most_splits")) for use in uses(x))
        for x in outer_sums
    }
    return Body(program.precision, steps, tuple(x for x in _numbers(program.outputs) if x in born), weight_grads)


def widths(values: Sequence[Value]) -> tuple[int, ...]:
    return tuple(x.width for x in values)


def _numbers(values: tuple[Value, ...]) -> tuple[int, ...]:
    return tuple(x.number for x in values)


def _lookup(each: Instruction) -> Step:
    y = each.result
    return Step(y.width, (), (), _IDENTITY, (y.number,), (y.dtype,), lookup=Lookup(each))


def _step(each: Instruction, definitions: dict[Value, Instruction]) -> Step:
    op = next((definitions[x] for x in each.operands[:1] if x in definitions and definitions[x].op in TRANSIENT), None)
    operands = each.operands[bool(op) :]
    expression = each.expression if op else replace(each.expression, inputs=("y", *each.expression.inputs))
    sources = [definitions[x] for x in operands if x in definitions]
    draws = tuple((x.result.number, x.get("stream")) for x in sources if x.op == "rand")
    dtypes = tuple(x.dtype for x in each.results)
    step = Step(each.result.width, (), _numbers(operands), expression, _numbers(each.results), dtypes, draws=draws)
    repeats = tuple((x.result.number, Repeat(x.get("times"), x.get("period"))) for x in sources if x.op == "repeat")
    step = replace(step, repeats=repeats, column_ops=tuple(ColumnOp.of(x) for x in sources if x.op in LAZY))
    if op is None:
        return step
    if op.op == "matmul":
        weight, *pieces = op.operands
        starts = accumulate((x.width for x in pieces), initial=0)
        products = (Factors(x.number, weight.number, at, at + x.width) for x, at in zip(pieces, starts, strict=False))
    elif op.op == "matmul_grad":
        factors = grad_terms(op, op.operands)
        products = (Factors(g.number, w.number, at, at + step.width, transposed=True) for g, w, at in factors)
    else:
        return replace(step, row_op=RowOp(ROW_OPS[op.op], tuple(x for _, x in op.attributes), _numbers(op.operands)))
    return replace(step, products=tuple(products))


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise Refusal(problem)


def _check(program: RowProgram) -> None:
    # The result of a lookup is at hand like that of a map.
    ops = {x: "map" if each.op == "lookup" else each.op for x, each in program.definitions().items()}
    ended = {
        y for each in program.find("map") for y in each.results if any(ops.get(x) in TOTALS for x in each.operands)
    }

    def is_readable(x: Value, place: int, reader: Instruction) -> bool:
        op, y = ops.get(x, "input"), reader.result
        if reader.op in REDUCTIONS:
            return op == ("input" if x.dtype == torch.int64 else "map")
        if op == "input" or x in ended:
            takes_integers = reader.op in ("map", "rand", "lookup")
            return op == "input" and reader.op not in TOTALS and (x.dtype != torch.int64 or takes_integers)
        if reader.op == "map" and not y.is_matrix:
            return op in (*TOTALS, "size")
        if reader.op == "map":
            is_at_hand = op in ("map", "rand", "broadcast", *LAZY) or (op in TRANSIENT and place == 0)
            return op == "repeat" or (x.shape == y.shape and is_at_hand)
        return op == "map" or (op == "broadcast" and reader.op not in TOTALS)

    if reason := why_not_dtypes([program.factor_dtype, *(x.dtype for x in program.values if x.dtype != torch.int64)]):
        raise Refusal(reason)
    _require(all(0 not in x.shape for x in program.values), "a layer has no inputs or no outputs")
    for each in program.instructions:
        _require(each.op in _OTHER_OPS or each.op in ROW_OPS, f"the kernels have no {each.op}")
        is_narrow = each.op not in LAZY or all(x.width <= WIDEST for x in (each.result, *each.operands))
        _require(is_narrow, f"the kernels move values along rows of at most {WIDEST}")
        is_uniform = each.op != "outer_sum" or len(set(map(widths, uses(each)))) == 1
        _require(is_uniform, "the uses in an outer sum must have their pieces alike")
        fits = all(is_readable(x, place, each) for place, x in enumerate(each.operands))
        _require(fits, f"the kernels cannot bring its operands to the {each.op} that gives {each.result.name}")
    lookups = (*program.find("lookup"), *program.find("repeat"))
    _require(all(x not in ops for each in lookups for x in each.operands), "a lookup reads only inputs")
    _require(not (program.ensemble and any(ANY in x.shape for x in program.values)), "an ensemble has no tables")
    is_short = all(parts_of(each) <= MOST_PARTS for each in program.find("group_reduce"))
    _require(is_short, "a group has too many rows")
    is_for_one = any(x.result.shape for x in program.instructions if x.op in TOTALS)
    _require(not (program.ensemble and is_for_one), "an ensemble's sums are scalars")
    are_new = all(ops.get(x) in ("map", "outer_sum", *REDUCTIONS) for x in program.outputs)
    _require(are_new and len(set(program.outputs)) == len(program.outputs), "an output must be a new tensor")
