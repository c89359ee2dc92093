"""The row IR. docs/architecture.md defines it, and ops.py has the meaning of each op."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ..expression.expression import Builder, Expression, Operand

ROWS = "rows"  # the one dim that is known only at run time
ANY = "any"  # the height of a table, which each call may choose

Shape = tuple[int | str, ...]

# For each precision, the dtype that the factors of a product are rounded to.
FACTOR_DTYPES = {
    "float64": torch.float64,
    "float32": torch.float32,
    "tf32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}


class Value(NamedTuple):
    """A tensor that is an input, or the result of one instruction."""

    number: int
    dtype: torch.dtype
    shape: Shape

    @property
    def name(self) -> str:
        return f"v{self.number}"

    @property
    def has_rows(self) -> bool:
        return self.shape[:1] == (ROWS,)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape and isinstance(self.shape[-1], int) else 1

    def sized(self, rows: Any) -> tuple[Any, ...]:
        """Its shape with so many rows."""
        return tuple(rows if dim == ROWS else dim for dim in self.shape)


@dataclass(frozen=True)
class Instruction:
    op: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]  # only a map has several, and they have one shape
    attributes: tuple[tuple[str, Any], ...] = ()

    def get(self, name: str, default: Any = None) -> Any:
        return dict(self.attributes).get(name, default)

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def expression(self) -> Expression:
        """That of a map has an input for each operand, and an output for each result. A lookup may have one too."""
        expression: Expression = self.get("expression")
        return expression


@dataclass(frozen=True)
class RowProgram:
    """`precision` says how its products multiply: "float64", "float32", "tf32", "float16" or "bfloat16".

    With an `ensemble`, it is the code of each of that many networks. An input may then have a further first dim, with
    a value for each network, and all outputs have one. Only scalars have none, since sums run over all networks.
    """

    precision: str
    inputs: tuple[Value, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[Value, ...]
    ensemble: int | None = None

    @property
    def factor_dtype(self) -> torch.dtype:
        return FACTOR_DTYPES[self.precision]

    @property
    def values(self) -> list[Value]:
        return [*self.inputs, *(x for each in self.instructions for x in each.results)]

    def networks(self, x: Value) -> tuple[int, ...]:
        """The dims that a value which it computes has before those of its shape."""
        return (self.ensemble,) if self.ensemble and x.shape else ()

    def definitions(self) -> dict[Value, Instruction]:
        return {x: each for each in self.instructions for x in each.results}

    def find(self, op: str) -> list[Instruction]:
        return [each for each in self.instructions if each.op == op]

    def pruned(self) -> RowProgram:
        """Without what no output needs. A value that is among the inputs is read, and not computed again."""
        given, needed, kept = set(self.inputs), set(self.outputs), []
        for each in reversed(self.instructions):
            if wanted := [x for x in each.results if x in needed and x not in given]:
                kept.append(each if len(wanted) == len(each.results) else _only(each, wanted))
                needed.update(kept[-1].operands)
        # One input stays in any case, to tell the device.
        inputs = tuple(x for x in self.inputs if x in needed) or self.inputs[:1]
        return replace(self, inputs=inputs, instructions=tuple(reversed(kept)))

    def renumbered(self) -> RowProgram:
        """With its values numbered in order, so that equal code has equal text."""
        new = {x: x._replace(number=i) for i, x in enumerate(self.values)}

        def renamed(values: Iterable[Value]) -> tuple[Value, ...]:
            return tuple(map(new.__getitem__, values))

        body = (replace(x, operands=renamed(x.operands), results=renamed(x.results)) for x in self.instructions)
        return replace(self, inputs=renamed(self.inputs), instructions=tuple(body), outputs=renamed(self.outputs))


class MapBuilder(Builder):
    """Collects the statements of one map. Its operands are in the order in which they were first read."""

    def __init__(self) -> None:
        super().__init__()
        self._operands: dict[str, Value] = {}

    def read(self, x: Value) -> Operand:
        self._operands[x.name] = x
        return x.name

    def instruction(self, results: Mapping[Value, Operand]) -> Instruction:
        expression = self.finish(list(self._operands), list(results.values()))
        names = [name for name in expression.inputs if expression.reads(name)]
        expression = replace(expression, inputs=tuple(names)).renamed([f"a{i}" for i in range(len(names))])
        operands = tuple(self._operands[name] for name in names)
        return Instruction("map", operands, tuple(results), (("expression", expression),))


def _only(each: Instruction, wanted: Sequence[Value]) -> Instruction:
    code = MapBuilder()
    outputs = dict(zip(each.results, code.inline(each.expression, list(map(code.read, each.operands))), strict=True))
    return code.instruction({x: outputs[x] for x in wanted})


class Emitter:
    """Collects instructions, whose results are numbered on from those of some other values."""

    def __init__(self, after: Iterable[Value] = ()) -> None:
        self.instructions: list[Instruction] = []
        self._numbers: Iterator[int] = itertools.count(1 + max((x.number for x in after), default=-1))

    def value(self, dtype: torch.dtype, shape: Shape) -> Value:
        return Value(next(self._numbers), dtype, shape)

    def add(self, instruction: Instruction) -> Value:
        self.instructions.append(instruction)
        return instruction.result

    def emit(self, op: str, operands: Iterable[Value], dtype: torch.dtype, shape: Shape, **attributes: Any) -> Value:
        """Attributes that are None are left out."""
        given = tuple((name, x) for name, x in attributes.items() if x is not None)
        return self.add(Instruction(op, tuple(operands), (self.value(dtype, shape),), given))

    def emit_map(
        self, write: Callable[..., Operand], operands: Sequence[Value | str], dtype: torch.dtype, shape: Shape
    ) -> Value:
        """`write(call, *operands)` gives the result by calls of functions. An operand may be the text of a constant."""
        code = MapBuilder()
        result = write(code.call, *(x if isinstance(x, str) else code.read(x) for x in operands))
        return self.add(code.instruction({self.value(dtype, shape): result}))

    def apply(self, function: str, operands: Sequence[Value | str], dtype: torch.dtype, shape: Shape) -> Value:
        """A map of one function."""
        return self.emit_map(lambda call, *given: call(function, *given), operands, dtype, shape)

    def cast(self, x: Value | str, dtype: torch.dtype, shape: Shape | None = None) -> Value:
        """A map that copies, and broadcasts to the shape if there is one."""
        return self.emit_map(lambda _, given: given, [x], dtype, x.shape if shape is None else shape)  # type: ignore[union-attr]
