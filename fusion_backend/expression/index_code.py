"""Evaluates and prints expressions that compute an index, from floats and 64-bit integers.

Each value has the type of the function that gave it, and a constant that of the function that takes it. They have no
derivative, and call only functions with CUDA code of their own.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .cuda import literal
from .expression import Expression, Operand
from .integer_functions import INDEX_FUNCTIONS, INTEGER_FUNCTIONS
from .tracing import without_division


def evaluate(code: Expression, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """With PyTorch's ops, and with floats of that dtype. The outputs are broadcast to one shape."""
    values: dict[Operand, Any] = {
        name: x.to(dtype) if x.is_floating_point() else x for name, x in zip(code.inputs, inputs, strict=True)
    }

    def real(x: Operand) -> Tensor:
        return values[x] if x in values else inputs[0].new_full((), float(x), dtype=torch.float64).to(dtype)

    for i, (name, args) in enumerate(code.statements):
        function = INDEX_FUNCTIONS[name]
        if name in INTEGER_FUNCTIONS:
            values[i] = function.eager(*(values[x] if x in values else int(float(x)) for x in args))
        else:
            values[i] = function.eager(*map(real, args[: function.operands]), *map(float, args[function.operands :]))
    return list(torch.broadcast_tensors(*map(real, code.outputs)))


def index_function(name: str, code: Expression) -> str:
    """Source for `name()(inputs...) -> Pick`, for index code that gives a place and a weight.

    Each product is rounded by itself, as in eager, since the last bit may decide a place.
    """
    names: dict[Operand, str] = {x: x for x in code.inputs}
    lines = []
    for i, (called, args) in enumerate(without_division(x, code.inputs) for x in code.statements):
        function, is_integer = INDEX_FUNCTIONS[called], called in INTEGER_FUNCTIONS
        printed = (names.get(x) or (f"({int(float(x))}LL)" if is_integer else literal(float(x))) for x in args)
        text = "__fmul_rn({0}, {1})" if called == "mul" else str(function.cuda)
        kind, names[i] = "i64" if is_integer else "bool" if function.boolean else "float", f"t{i}"
        lines.append(f"    const {kind} t{i} = {text.format(*printed, angles='')};\n")
    place, weight = (names.get(x) or literal(float(x)) for x in code.outputs)
    return (
        f"__device__ __forceinline__ auto {name}() {{\n"
        f"  return []({', '.join(f'const auto {x}' for x in code.inputs)}) {{\n"
        f"{''.join(lines)}"
        f"    return Pick{{{place}, float({weight})}};\n"
        "  };\n"
        "}\n"
    )
