"""The derivative of a maximum or a minimum over each group of rows, without the rows.

They could not be compared again in the backward pass, whose kernel may round them in another way. So the forward pass
marks the rows that reach the extreme of each short part of a group. The derivative is then that of a masked sum.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..expression.expression import Operand
from .across import AS_A_POOL, MOST_MARKED, ONE_MARK
from .ir import ANY, ROWS, Emitter, Instruction, RowProgram, Value


class GroupExtreme(NamedTuple):
    each: Instruction
    # Further results of the forward pass, with a row for each part:
    extremes: Value
    marks: Value
    # Further inputs of the masked sum:
    winners: Value  # for each part, a bit for each of its rows
    scales: Value  # for each row of a part, what makes its bit the first after the point
    counts: Value  # for each group, the number of its winners. If the `first` takes all, it is not read.

    def inputs(self, results: Mapping[Value, Tensor]) -> dict[Value, Tensor]:
        each, length = self.each, _part_length(self.each)
        count = each.get("size") // length
        extremes, marks = (results[x].unflatten(0, (-1, count)) for x in (self.extremes, self.marks))
        best, place = (torch.max if each.get("kind") == "max" else torch.min)(extremes, 1, keepdim=True)
        parts, bits = (torch.arange(n, device=best.device)[:, None] for n in (count, length))
        found = {self.scales: (0.5 / (1 << bits)).float()}
        if not each.get("first"):
            marks = marks * (extremes == best)
            return found | {self.winners: marks.flatten(0, 1), self.counts: (marks // ONE_MARK).sum(1)}
        if each.get("first") == AS_A_POOL:
            place = torch.maximum(place, (parts * extremes.isnan()).amax(1, keepdim=True))
            marks = marks.where(~best.isnan(), _highest_bit(marks.int() % ONE_MARK))
        return found | {self.winners: (marks.gather(1, place) * (parts == place)).flatten(0, 1)}


def with_marks(program: RowProgram, varying: Collection[Value]) -> tuple[RowProgram, list[GroupExtreme]]:
    """With the instructions that its `varying` extremes need. Their results are not among its outputs."""
    emitter, found = Emitter(program.values), []
    for each in program.find("group_reduce"):
        if each.get("kind") != "sum" and each.result in varying:
            shape, how = each.result.shape, {"kind": each.get("kind"), "size": _part_length(each)}
            results = (
                emitter.emit("group_reduce", each.operands, torch.float32, shape, **how, marks=x) for x in (None, True)
            )
            inputs = (emitter.value(torch.float32, x) for x in (shape, (ANY, 1), shape))
            found.append(GroupExtreme(each, *results, *inputs))
    inputs = (x for each in found for x in (each.winners, each.scales, each.counts))
    instructions = (*program.instructions, *emitter.instructions)
    return replace(program, inputs=(*program.inputs, *inputs), instructions=instructions), found


def as_masked_sums(program: RowProgram, extremes: Collection[GroupExtreme]) -> RowProgram:
    """A program with the same gradients. It is one that `with_marks` gave."""
    emitter, by_result = Emitter(program.values), {x.each.result: x for x in extremes}
    for each in program.instructions:
        if each.result in by_result:
            how = ("kind", "sum"), ("size", each.get("size"))
            each = replace(each, operands=(_masked(emitter, by_result[each.result]),), attributes=how)
        emitter.add(each)
    return replace(program, instructions=tuple(emitter.instructions))


def _masked(emitter: Emitter, extreme: GroupExtreme) -> Value:
    """As in eager, shares are multiplied, so that a NaN among the rows makes all their gradients NaN."""
    each, length = extreme.each, _part_length(extreme.each)

    def repeated(table: Value, times: int, period: int | None = None) -> Value:
        return emitter.emit("repeat", [table], table.dtype, (ROWS, table.width), times=times, period=period)

    def write(f: Callable[..., Operand], x: Operand, winners: Operand, scale: Operand, *count: Operand) -> Operand:
        shifted = f("mul", winners, scale)
        fraction = f("sub", shifted, f("floor", shifted))  # of this row's bit, and those of the earlier rows
        if each.get("first"):
            return f("where", f("eq", fraction, "0.5"), x, "0.0")
        return f("mul", x, f("mul", f("real", f("ge", fraction, "0.5")), f("reciprocal", *count)))

    (x,), counts = each.operands, () if each.get("first") else (repeated(extreme.counts, each.get("size")),)
    operands = x, repeated(extreme.winners, length), repeated(extreme.scales, 1, length), *counts
    return emitter.emit_map(write, operands, x.dtype, x.shape)


def _highest_bit(x: Tensor) -> Tensor:
    for shift in (1, 2, 4, 8):
        x = x | x >> shift
    return x - (x >> 1)


def _part_length(each: Instruction) -> int:
    return math.gcd(each.get("size"), MOST_MARKED)
