"""Splits the gradient of a weight with several uses, where the kernels cannot keep it in one accumulator."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import Gpu, Instruction, Launch, RowProgram, Value
from fusion_backend.rows.ir import Emitter
from fusion_backend.rows.ops import uses

from ..common.tensors import scratch
from .ensemble import Ensemble
from .precision import PRECISIONS
from .problems import Problems
from .steps import widths


class Apart(NamedTuple):
    """A program that gives the `parts` in float32, in the place of the outputs that are their sums."""

    program: RowProgram
    parts: dict[Value, list[Value]]


def apart(program: RowProgram, key: Callable[[Sequence[Value]], Hashable] | None = None) -> Apart:
    """Only the uses with the same `key` stay in one outer sum. Without a key, none do."""
    emitter, parts = Emitter(program.values), dict[Value, list[Value]]()
    for each in program.instructions:
        groups = defaultdict[Hashable, list[Value]](list)
        for i, use in enumerate(uses(each) if each.op == "outer_sum" else ()):
            groups[key(use) if key else i] += use
        if len(groups) < 2:
            emitter.add(each)
        else:
            parts[each.result] = [emitter.add(_part(emitter, each, operands)) for operands in groups.values()]
    outputs = tuple(part for x in program.outputs for part in parts.get(x, [x]))
    return Apart(replace(program, instructions=tuple(emitter.instructions), outputs=outputs), parts)


def _part(emitter: Emitter, each: Instruction, operands: Sequence[Value]) -> Instruction:
    return replace(each, operands=tuple(operands), results=(emitter.value(torch.float32, each.result.shape),))


def launches(
    gpu: Gpu,
    program: RowProgram,
    outputs: Sequence[Tensor],
    plan: Callable[[RowProgram, Sequence[Tensor]], list[Launch]],
) -> list[Launch]:
    """Those that `plan` lists for a program and its outputs, and one that adds up the parts in order."""
    split, parts = apart(program, widths)
    tensors = dict(zip(program.outputs, outputs, strict=True))
    ensemble = Ensemble(program.ensemble)
    gemm = Problems(ensemble.share_of(gpu), PRECISIONS[program.precision], None)
    for x, some in parts.items():
        networks, result = program.networks(x), ensemble.first(tensors[x], len(x.shape))
        stack = scratch(*networks, len(some), count := result.numel())
        for part, row in zip(some, stack.unbind(-2), strict=True):
            tensors[part] = row.as_strided(tensors[x].shape, (*row.stride()[:-1], *result.stride()))
        gemm.sum_rows(ensemble.first(stack, 2), result.as_strided((1, count), (count, 1)), len(some))
    return [*plan(split, [tensors[x] for x in split.outputs]), *ensemble.launches(gpu, gemm.launches())]
