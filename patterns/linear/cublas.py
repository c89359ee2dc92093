"""Hands a program's largest weight gradients in 16 bits to cuBLAS, which is about twice as fast at them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, count

import torch
from torch import Tensor

from fusion_backend.pattern import Expression, size_hint

from .program import MAX_WIDTH, Program, Step, Total

Run = Callable[[Sequence[Tensor], str], Sequence[Tensor]]

_LEAST_ROWS = 1 << 13
_ALIGNMENT = 8  # of the widths, without which cuBLAS is no faster
_COPY = Expression.parse("(y, a0) return a0")


def run_with_cublas(program: Program, inputs: Sequence[Tensor], run: Run) -> Sequence[Tensor]:
    """Gives what `run` would for a program without folds. That still runs the rest, and casts cuBLAS's factors."""
    dtype, values = program.factor_dtype, dict(zip(program.inputs, inputs, strict=True))
    kinds = {x: (tensor.shape[1], tensor.dtype) for x, tensor in values.items() if tensor.dim() == 2}
    kinds |= {x: (step.width, t) for step in program.steps for x, t in zip(step.results, step.dtypes, strict=True)}

    def is_large(total: Total, piece: int) -> bool:
        widths = (size_hint(kinds[x][0]) for x in (total.left, piece))
        return not total.column_major and all(n > MAX_WIDTH and n % _ALIGNMENT == 0 for n in widths)

    large = [(total.left, x) for total in program.totals for x in total.right if is_large(total, x)]
    if not large or dtype == torch.float32 or size_hint(inputs[0].shape[0]) < _LEAST_ROWS:
        return run(inputs, str(program))

    def is_handed(total: Total) -> bool:
        return any(is_large(total, x) for x in total.right)

    def parts(total: Total) -> list[Total]:
        return [replace(total, right=(x,)) for x in total.right] if is_handed(total) else [total]

    fresh = count(1 + max(*values, *kinds))
    factors = {x: x if kinds[x][1] == dtype else next(fresh) for x in dict.fromkeys(chain(*large))}
    casts = [Step(int(kinds[x][0]), (), (x,), _COPY, (y,), (dtype,)) for x, y in factors.items() if x != y]
    outputs = tuple(dict.fromkeys([*program.outputs, *(x for x in factors.values() if x not in values)]))
    totals = tuple(part for total in program.totals for part in parts(total) if not is_handed(part))
    rest = replace(program, steps=(*program.steps, *casts), outputs=outputs, totals=totals).pruned()
    results = iter(run([values[x] for x in rest.inputs], str(rest)) if outputs or totals else [])
    values |= {x: next(results) for x in outputs}

    def result(total: Total) -> Tensor:
        first, *others = (
            values[factors[x.left]].T @ values[factors[x.right[0]]] if is_handed(x) else next(results)
            for x in parts(total)
        )
        return (torch.cat([first, *others], 1) if others else first).to(total.dtype)

    return [*(values[x] for x in program.outputs), *map(result, program.totals)]
