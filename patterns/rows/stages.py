"""Cuts the backward pass of a wide network into programs, so that memory is freed between them."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from fusion_backend.pattern import RowProgram, Value

from .cublas import Run, run_with_cublas
from .steps import MAX_WIDTH


def run_in_stages(program: RowProgram, inputs: Sequence[Tensor], rows: int, run: Run) -> list[Tensor]:
    tensors = dict(zip(program.inputs, inputs, strict=True))
    for stage in _stages(program):
        tensors.update(
            zip(stage.outputs, run_with_cublas(stage, [tensors[x] for x in stage.inputs], rows, run), strict=True)
        )
    return [tensors[x] for x in program.outputs]


def _stages(program: RowProgram) -> list[RowProgram]:
    """A stage ends with a wide map. A weight's gradient runs beside the map that follows its last factor."""
    stage_of: dict[Value, int] = {}
    following: dict[Value, int] = {}  # the stage of the next map
    stage = 0
    for each in program.instructions:
        if each.op == "map":
            stage_of |= dict.fromkeys(each.results, stage)
            stage += each.result.is_matrix and each.result.width > MAX_WIDTH
            following |= dict.fromkeys(each.results, stage)
        elif each.op == "outer_sum":
            stage_of[each.result] = max(following.get(x, 0) for x in each.operands)

    needed, found = set(program.outputs), []
    for i in reversed(range(stage + 1)):
        if outputs := tuple(x for x, its in stage_of.items() if its == i and x in needed):
            inputs = (*program.inputs, *(x for x, its in stage_of.items() if its < i))
            found.append(replace(program, inputs=inputs, outputs=outputs).pruned())
            needed.update(found[-1].inputs)
    return found[::-1]
