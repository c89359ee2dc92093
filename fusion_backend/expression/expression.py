"""A pointwise expression as a straight-line program, with a text form that ops take as an argument."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from .functions import FUNCTIONS
from .integer_functions import INDEX_FUNCTIONS

# An input's name, the index of an earlier statement, or the text of a constant.
Operand = str | int
Statement = tuple[str, tuple[Operand, ...]]

MAX_EXPRESSION = 128  # functions. It bounds the search for an expression, and the code that is printed for it.

_NAME = r"(?!t\d+\b|inf\b|nan\b)[a-z][a-z0-9_]*"
_TEXT = re.compile(r"\((.*?)\) (.*?)return (.*)")
_STATEMENT = re.compile(r"t(\d+) = (\w+)\((.*)\)")


def constant(value: float) -> str:
    return repr(float(value))


@dataclass(frozen=True)
class Expression:
    """A function from some scalars to some scalars, applied elementwise.

    `str()` gives text such as `(x, b) t0 = add(x, b); t1 = tanh(t0); return t1`, and `parse` reads it back.
    """

    inputs: tuple[str, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[Operand, ...]

    def __str__(self) -> str:
        def listed(operands: Iterable[Operand]) -> str:
            return ", ".join(f"t{x}" if isinstance(x, int) else x for x in operands)

        body = "".join(f"t{i} = {name}({listed(args)}); " for i, (name, args) in enumerate(self.statements))
        return f"({listed(self.inputs)}) {body}return {listed(self.outputs)}"

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str, is_index_code: bool = False) -> Expression:
        whole, functions = _TEXT.fullmatch(text), INDEX_FUNCTIONS if is_index_code else FUNCTIONS
        if whole is None or not all(re.fullmatch(_NAME, name) for name in whole[1].split(", ")):
            raise ValueError(f"not an expression: {text!r}")
        inputs = tuple(whole[1].split(", "))
        known: dict[str, Operand] = {name: name for name in inputs}

        def operands(words: str) -> tuple[Operand, ...]:
            return tuple(known[word] if word in known else constant(float(word)) for word in words.split(", "))

        statements: list[Statement] = []
        for line in whole[2].split("; ")[:-1]:
            parts = _STATEMENT.fullmatch(line)
            if parts is None or parts[2] not in functions:
                raise ValueError(f"not a statement of an expression: {line!r}")
            function, args = functions[parts[2]], operands(parts[3])
            if len(args) != function.operands + function.constants:
                raise ValueError(f"wrong number of arguments in {line!r}")
            statements.append((parts[2], args))
            known[f"t{parts[1]}"] = len(statements) - 1
        return Expression(inputs, tuple(statements), operands(whole[3]))

    @staticmethod
    def join(inputs: Sequence[str], *parts: Expression | float) -> Expression:
        """One expression over `inputs` with the outputs of all `parts`. What they share is computed once."""
        builder, outputs = Builder(), list[Operand]()
        for part in parts:
            outputs += builder.inline(part) if isinstance(part, Expression) else [constant(part)]
        return builder.finish(inputs, outputs)

    def output(self, index: int) -> Expression:
        """The expression for one of the outputs."""
        builder = Builder()
        return builder.finish(self.inputs, [builder.inline(self)[index]])

    def then(self, other: Expression) -> Expression:
        """`other` applied to this one's outputs."""
        builder = Builder()
        return builder.finish(self.inputs, builder.inline(other, builder.inline(self)))

    def renamed(self, inputs: Sequence[str]) -> Expression:
        """With other names for its inputs."""
        new: dict[Operand, Operand] = dict(zip(self.inputs, inputs, strict=True))
        statements = tuple((name, tuple(new.get(x, x) for x in args)) for name, args in self.statements)
        return Expression(tuple(inputs), statements, tuple(new.get(x, x) for x in self.outputs))

    def reads(self, name: str) -> bool:
        return name in self.outputs or any(name in args for _, args in self.statements)

    def differentiates(self, name: str) -> bool:
        """Whether the outputs' gradients reach this input."""
        reached: set[Operand] = {name}
        for i, (called, args) in enumerate(self.statements):
            if called != "detach" and not FUNCTIONS[called].boolean and not reached.isdisjoint(args):
                reached.add(i)
        return not reached.isdisjoint(self.outputs)

    def __call__(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Evaluates with PyTorch's ops. The inputs share a floating dtype; every output has their broadcast shape."""
        values: dict[Operand, torch.Tensor] = dict(zip(self.inputs, inputs, strict=True))

        def value(operand: Operand) -> torch.Tensor:
            if operand in values:
                return values[operand]
            # A cast overflows to infinity, as eager's arithmetic does. A fill would raise.
            return inputs[0].new_full((), float(operand), dtype=torch.float64).to(inputs[0].dtype)

        for i, (name, args) in enumerate(self.statements):
            function = FUNCTIONS[name]
            values[i] = function.eager(*map(value, args[: function.operands]), *map(float, args[function.operands :]))
        shape = torch.broadcast_shapes(*(x.shape for x in inputs))
        return tuple(value(output).to(inputs[0].dtype).expand(shape) for output in self.outputs)


class Builder:
    """Collects statements, and merges those that are repeated."""

    def __init__(self) -> None:
        self._statements: dict[Statement, int] = {}

    def call(self, name: str, *operands: Operand) -> Operand:
        return self._statements.setdefault((name, operands), len(self._statements))

    def inline(self, expression: Expression, inputs: Sequence[Operand] = ()) -> list[Operand]:
        """Its inputs keep their names, unless others are given."""
        renamed: dict[Operand, Operand] = dict(zip(expression.inputs, inputs or expression.inputs, strict=True))
        for i, (name, args) in enumerate(expression.statements):
            renamed[i] = self.call(name, *(renamed.get(x, x) for x in args))
        return [renamed.get(x, x) for x in expression.outputs]

    def finish(self, inputs: Sequence[str], outputs: Sequence[Operand]) -> Expression:
        """The expression, without the statements that no output needs."""
        needed = set(outputs)
        for (_, args), i in reversed(self._statements.items()):
            if i in needed:
                needed.update(args)
        kept = {i: statement for statement, i in self._statements.items() if i in needed}
        position: dict[Operand, Operand] = {old: new for new, old in enumerate(kept)}

        def moved(operands: Iterable[Operand]) -> tuple[Operand, ...]:
            return tuple(position.get(x, x) for x in operands)

        return Expression(tuple(inputs), tuple((name, moved(args)) for name, args in kept.values()), moved(outputs))
