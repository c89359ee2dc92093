"""Rows that are read from a table by index.

A lookup with an `expression` adds up several rows in each field. That index code gives each one's place and weight,
from a column of each further operand.

To a derivative, they are an input: the forward pass keeps them if need be, and never the table, which may be large.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..expression.index_code import evaluate
from .ir import ANY, ROWS, Instruction, RowProgram, Value


class Walk(NamedTuple):
    """The column of an operand that the index code reads for each term of each field."""

    start: int
    field_step: int
    term_step: int

    @staticmethod
    def of(each: Instruction) -> list["Walk"]:
        return [Walk(*x) for x in zip(*map(each.get, ("starts", "field_steps", "term_steps")), strict=True)]

    def column(self, field: Any, term: Any) -> Any:
        return self.start + self.field_step * field + self.term_step * term


def fields_of(each: Instruction) -> int:
    return each.result.width // each.operands[0].width


def fits(each: Instruction, y: Value, table: Value, *operands: Value) -> bool:
    if each.expression:
        corners = [(field, term) for field in (0, fields_of(each) - 1) for term in (0, each.get("terms") - 1)]
        walks = zip(operands, Walk.of(each), strict=True)
        is_read = all(
            x.shape in ((ROWS, x.width), (x.width,)) and 0 <= walk.column(*corner) < x.width
            for x, walk in walks
            for corner in corners
        )
        has_shapes = (table.shape, y.shape) == ((ANY, table.width), (ROWS, fields_of(each) * table.width))
        has_code = (len(each.expression.inputs), len(each.expression.outputs)) == (len(operands), 2)
        return is_read and has_shapes and has_code and each.get("terms") > 0
    (index,) = operands
    shapes = (ANY, table.width), (ROWS, index.width), (ROWS, index.width * table.width)
    return (table.shape, index.shape, y.shape) == shapes and (index.dtype, y.dtype) == (torch.int64, table.dtype)


def look_up(each: Instruction, table: Tensor, operands: Sequence[Tensor], rows: Any, dtype: torch.dtype) -> Tensor:
    index, weights = _picks(each, operands, rows, dtype) if each.expression else (operands[0], None)
    found = table[index] if each.get("wraps") else torch.embedding(table, index, each.get("padding", -1))
    return (found if weights is None else (found.to(dtype) * weights[..., None]).sum(2)).flatten(1)


def _picks(each: Instruction, operands: Sequence[Tensor], rows: Any, dtype: torch.dtype) -> list[Tensor]:
    """The places and the weights, as [rows, fields, terms]."""
    field, term = (torch.arange(n, device=operands[0].device) for n in (fields_of(each), each.get("terms")))
    read = [x.detach()[..., at.column(field[:, None], term)] for x, at in zip(operands, Walk.of(each), strict=True)]
    return [x.expand(rows, -1, -1) for x in evaluate(each.expression, read, dtype)]


def spread(each: Instruction, operands: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, Tensor]:
    """The place of each row that the lookup read, [rows, places], and their gradients, [rows, places, width]."""
    grad = grad.unflatten(1, (fields_of(each), each.operands[0].width))
    if not each.expression:
        return operands[0], grad
    index, weights = _picks(each, operands, grad.shape[0], torch.promote_types(grad.dtype, torch.float32))
    return index.flatten(1), (grad[:, :, None] * weights[..., None]).flatten(1, 2)


def as_inputs(program: RowProgram) -> RowProgram:
    """With the results of its lookups among its inputs."""
    found, others = program.find("lookup"), tuple(x for x in program.instructions if x.op != "lookup")
    return replace(program, inputs=(*program.inputs, *(x.result for x in found)), instructions=others)


def delayed(program: RowProgram) -> RowProgram:
    """With each lookup after the last map that comes before its first reader, so that its result need not wait."""
    waiting, ordered, place = {x.result: x for x in program.find("lookup")}, list[Instruction](), 0
    for each in as_inputs(program).instructions:
        due = [waiting.pop(x) for x in each.operands if x in waiting]
        ordered[place:place] = due
        ordered.append(each)
        place = len(ordered) if each.op == "map" else place + len(due)
    return replace(program, instructions=(*ordered, *waiting.values()))
