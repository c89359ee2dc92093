"""Hands a program's largest weight gradients in 16 bits to cuBLAS, which is about twice as fast at them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fusion_backend.pattern import Instruction, RowProgram, Value, size_hint
from fusion_backend.rows.ir import Emitter

from .steps import MAX_WIDTH

Run = Callable[[Sequence[Tensor], RowProgram], Sequence[Tensor]]

_LEAST_ROWS = 1 << 13
_ALIGNMENT = 8  # of the widths, without which cuBLAS is no faster


def run_with_cublas(program: RowProgram, inputs: Sequence[Tensor], rows: int, run: Run) -> Sequence[Tensor]:
    """Gives what `run` would. That still runs the rest, and casts cuBLAS's factors."""
    handed = [each for each in program.find("outer_sum") if any(_is_large(each, x) for x in each.operands[1:])]
    if not handed or program.factor_dtype == torch.float32 or size_hint(rows) < _LEAST_ROWS:
        return run(inputs, program)

    more, factors, small = Emitter(program.values), dict[Value, Value](), dict[tuple[Value, Value], Value]()
    for each in handed:
        g, *pieces = each.operands
        for x in pieces:
            if not _is_large(each, x):
                small[each.result, x] = more.emit("outer_sum", [g, x], each.result.dtype, (g.width, x.width))
            for y in (y for y in (g, x) if _is_large(each, x) and y not in factors):
                factors[y] = y if y.dtype == program.factor_dtype else more.cast(y, program.factor_dtype)

    tensors, theirs = dict(zip(program.inputs, inputs, strict=True)), {each.result for each in handed}
    wanted = (*(x for x in program.outputs if x not in theirs), *factors.values(), *small.values())
    if outputs := tuple(x for x in dict.fromkeys(wanted) if x not in tensors):
        rest = replace(program, instructions=(*program.instructions, *more.instructions), outputs=outputs).pruned()
        tensors.update(zip(outputs, run([tensors[x] for x in rest.inputs], rest), strict=True))
    for each in handed:
        (g, *pieces), y = each.operands, each.result
        parts = [
            tensors[small[y, x]] if (y, x) in small else tensors[factors[g]].T @ tensors[factors[x]] for x in pieces
        ]
        tensors[y] = (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).to(y.dtype)
    return [tensors[x] for x in program.outputs]


def _is_large(each: Instruction, piece: Value) -> bool:
    widths = each.operands[0].width, piece.width
    return not each.get("column_major") and all(n > MAX_WIDTH and n % _ALIGNMENT == 0 for n in widths)
