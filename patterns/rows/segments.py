"""Cuts the backward pass of a wide network into programs, so that memory is freed between them."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from fusion_backend.pattern import RowProgram, Value

from .cublas import Run, run_with_cublas
from .steps import MAX_WIDTH
from .tied import apart


def run_in_segments(program: RowProgram, inputs: Sequence[Tensor], rows: int, run: Run) -> list[Tensor]:
    """A tied weight's gradient is added up from parts, since one sum would hold the factors of all its uses."""
    tensors, (split, parts) = dict(zip(program.inputs, inputs, strict=True)), apart(program)
    for segment in _segments(split):
        tensors.update(
            zip(segment.outputs, run_with_cublas(segment, [tensors[x] for x in segment.inputs], rows, run), strict=True)
        )
    for x, (first, *others) in parts.items():
        tensors[x] = sum(map(tensors.__getitem__, others), tensors[first]).to(x.dtype)
    return [tensors[x] for x in program.outputs]


def _segments(program: RowProgram) -> list[RowProgram]:
    """A segment ends with a wide map. A weight's gradient runs beside the map that follows its last factor."""
    segment_of: dict[Value, int] = {}
    following: dict[Value, int] = {}  # the segment of the next map
    segment = 0
    for each in program.instructions:
        if each.op == "map":
            segment_of |= dict.fromkeys(each.results, segment)
            segment += each.result.is_matrix and each.result.width > MAX_WIDTH
            following |= dict.fromkeys(each.results, segment)
        elif each.op in ("outer_sum", "index_reduce"):
            segment_of[each.result] = max(following.get(x, 0) for x in each.operands)

    needed, found = set(program.outputs), []
    for i in reversed(range(segment + 1)):
        if outputs := tuple(x for x, its in segment_of.items() if its == i and x in needed):
            inputs = (*program.inputs, *(x for x, its in segment_of.items() if its < i))
            found.append(replace(program, inputs=inputs, outputs=outputs).pruned())
            needed.update(found[-1].inputs)
    return found[::-1]
