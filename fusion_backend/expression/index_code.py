"""Expressions that compute an index. They may call functions of 64-bit integers, which wrap around as eager's do.

Each value has the type of the function that gave it, and a constant that of the function that takes it. They have no
derivative, and call only functions with CUDA code of their own.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .functions import FUNCTIONS, Function

if TYPE_CHECKING:
    from .expression import Expression, Operand

INTEGER_FUNCTIONS = {
    "long": Function(1, Tensor.long, "i64({0})"),
    "wrapping_add": Function(2, operator.add, "i64(u64({0}) + u64({1}))"),
    "wrapping_sub": Function(2, operator.sub, "i64(u64({0}) - u64({1}))"),
    "wrapping_mul": Function(2, operator.mul, "i64(u64({0}) * u64({1}))"),
    "bit_and": Function(2, operator.and_, "{0} & {1}"),
    "bit_or": Function(2, operator.or_, "{0} | {1}"),
    "bit_xor": Function(2, operator.xor, "{0} ^ {1}"),
    # These take a constant that is positive, and for a shift below 64.
    "modulo": Function(1, operator.mod, "{0} % {1} + ({0} % {1} < 0 ? {1} : 0)", constants=1),
    "floor_divide": Function(1, operator.floordiv, "{0} / {1} - ({0} % {1} < 0)", constants=1),
    "shift_left": Function(1, operator.lshift, "i64(u64({0}) << {1})", constants=1),
    "shift_right": Function(1, operator.rshift, "{0} >> {1}", constants=1),
}
INDEX_FUNCTIONS = {name: x for name, x in FUNCTIONS.items() if x.cuda} | INTEGER_FUNCTIONS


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
