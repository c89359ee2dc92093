"""What a forward pass keeps for the backward pass."""

import math
from dataclasses import replace

from fusion_backend.pattern import RowProgram, Value, size_hint
from fusion_backend.rows.ir import Emitter
from fusion_backend.rows.residuals import with_residuals

from .steps import MAX_WIDTH, ROW_OPS

_LARGE = 1 << 18  # elements. A smaller input is copied along with the weights, in a launch that is there anyway.


def prepared(program: RowProgram, rows: int, recompute: bool) -> tuple[RowProgram, list[Value]]:
    """The program to differentiate, and the values that may be kept. What follows a sum is never computed again."""
    program, rounded = _with_rounded_inputs(program, size_hint(rows)) if recompute else (program, [])
    program = with_residuals(program)
    # The backward pass of an op such as a norm needs the op's input anyway, and has the residual from that.
    repeated = {each.result for each in program.instructions if each.op in ROW_OPS}
    results = (x.results if repeated.isdisjoint(x.operands) else x.results[:-1] for x in program.find("map"))
    others = (x for some in results for x in some if not (recompute and x.is_matrix))
    return program, [*program.outputs, *rounded, *others]


def _with_rounded_inputs(program: RowProgram, rows: int) -> tuple[RowProgram, list[Value]]:
    """Under autocast, eager keeps the rounded copy of an input, so the caller may overwrite the input itself.

    The kernel writes that copy as it reads the input. Keeping the input would take a launch that copies it whole.
    """
    factors = {x for each in program.find("matmul") for x in each.operands[1:]}
    factors -= {x for each in program.instructions if each.op != "matmul" for x in each.operands}
    wider = [x for x in program.inputs if x in factors and x.dtype.itemsize > program.factor_dtype.itemsize]
    large = [x for x in wider if x.width <= MAX_WIDTH and math.prod(x.sized(rows)) > _LARGE]
    casts = Emitter(program.values)
    rounded = {x: casts.cast(x, program.factor_dtype) for x in large}
    rest = (replace(each, operands=tuple(rounded.get(x, x) for x in each.operands)) for each in program.instructions)
    return replace(program, instructions=(*casts.instructions, *rest)), list(rounded.values())
