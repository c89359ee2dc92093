"""Rows that are read from a table by index.

To a derivative, they are an input: the forward pass keeps them if need be, and never the table, which may be large.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .ir import ANY, ROWS, Instruction, RowProgram, Value


def fits(each: Instruction, y: Value, table: Value, index: Value) -> bool:
    shapes = (ANY, table.width), (ROWS, index.width), (ROWS, index.width * table.width)
    return (table.shape, index.shape, y.shape) == shapes and (index.dtype, y.dtype) == (torch.int64, table.dtype)


def look_up(each: Instruction, table: Tensor, index: Tensor) -> Tensor:
    rows = table[index] if each.get("wraps") else torch.embedding(table, index, each.get("padding", -1))
    return rows.flatten(1)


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


def table_gradient(shape: Sequence[Any], uses: Sequence[tuple[Instruction, Tensor, Tensor]]) -> Tensor:
    """Each lookup comes with its index and its gradient. PyTorch adds those up, in a fixed order if it is asked to."""
    first, _, like = uses[0]
    total = like.new_zeros(shape, dtype=torch.promote_types(like.dtype, torch.float32))
    for each, index, grad in uses:
        grad = grad.unflatten(1, (index.shape[1], shape[1])).to(total.dtype)
        if (padding := each.get("padding")) is not None:
            grad = grad.masked_fill(index[..., None] == padding, 0)
        total = total.index_put([index], grad, accumulate=True)
    return total.to(first.result.dtype)
