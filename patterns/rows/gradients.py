"""Gives the gradients of a program's inputs the shapes and the layouts that autograd expects."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fusion_backend.pattern import Instruction, RowProgram, Value, size_hint
from fusion_backend.rows.derivatives import Backward
from fusion_backend.rows.ir import Emitter
from fusion_backend.rows.lookups import spread

from .table_sum import NO_PADDING, Use, table_sums

# A grid's rows, beyond which `table_sums` would take longer than all the rest of its training. Inductor adds up more
# without storing them. It does so in float64, where the order of its atomics next to never reaches a bit of float32.
_MOST_ORDERED_TERMS = 1 << 20


def by_columns(program: RowProgram, tracked: Mapping[Value, Tensor]) -> list[Value]:
    """The weights among these that are stored by columns."""
    weights = {each.operands[0] for each in program.find("matmul")}
    return [x for x, tensor in tracked.items() if x in weights and x.shape[0] != 1 and tensor.stride(-2) == 1]


def with_table_gradients(
    backward: Backward, lookups: Sequence[Instruction], shapes: Mapping[Value, Sequence[int]], sizes: Sequence[int]
) -> tuple[Backward, list[int]]:
    """Has it add up the gradients of `atomic` lookups itself, and give their tables'. It then needs more sizes."""
    atomic, program = {each.result: each.operands for each in lookups if each.get("atomic")}, backward.program
    targets, operands = dict(zip(program.outputs, backward.targets, strict=True)), defaultdict[Value, list[Value]](list)
    for y in [y for y, x in targets.items() if x in atomic]:
        table, index = atomic[targets.pop(y)]
        operands[table] += y, index
    emitter, sizes = Emitter((*program.values, *(x for each in lookups for x in each.operands))), list(sizes)
    for table, pairs in operands.items():
        targets[emitter.emit("index_reduce", pairs, torch.float32, table.shape, kind="sum", height=len(sizes))] = table
        sizes.append(shapes[table][0])
    indices = dict.fromkeys(x for pairs in operands.values() for x in pairs[1::2] if x not in program.inputs)
    instructions = (*program.instructions, *emitter.instructions)
    program = replace(program, inputs=(*program.inputs, *indices), instructions=instructions, outputs=tuple(targets))
    return backward._replace(program=program, saved=[*backward.saved, *indices], targets=list(targets.values())), sizes


def table_gradient(
    lookups: Sequence[Instruction], shape: Sequence[int], saved: Mapping[Value, Tensor], grads: Mapping[Value, Tensor]
) -> Tensor:
    """From the gradients of the results of one table's lookups."""
    uses = []
    for each in lookups:
        places, rows = spread(each, [saved[x] for x in each.operands[1:]], grads[each.result])
        uses.append(Use(0, places, rows, NO_PADDING if each.get("padding") is None else each.get("padding")))
    weighted = [size_hint(use.places.numel()) for each, use in zip(lookups, uses, strict=True) if each.expression]
    if sum(weighted) <= _MOST_ORDERED_TERMS:
        return table_sums(uses, {0: shape[0]})[0]
    total = uses[0].rows.new_zeros(shape, dtype=torch.float64)
    for _, index, terms, padding, *_ in uses:
        terms = terms if padding == NO_PADDING else terms.masked_fill(index[..., None] == padding, 0)
        total = total.index_put([index], terms.double(), accumulate=True)
    return total


def summed_to(x: Value, shape: Sequence[int], y: Value, grad: Tensor) -> Tensor:
    """The gradient `y` of an input `x` that was broadcast. Either may have a first dim for an ensemble's networks."""
    rank = max(len(x.shape), len(y.shape))

    def padded(sizes: Sequence[int], own: int) -> tuple[int, ...]:
        return *sizes[: len(sizes) - own], *[1] * (rank - own), *sizes[len(sizes) - own :]

    if grad.dim() == len(y.shape):
        return (grad.expand(1, -1) if grad.dim() < len(shape) else grad).sum_to_size(shape)
    return grad.view(padded(grad.shape, len(y.shape))).sum_to_size(padded(shape, len(x.shape))).view(shape)
