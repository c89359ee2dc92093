"""Builds one of a `Tail`'s row programs."""

import torch
from torch import Tensor

from fusion_backend.pattern import ROWS, Call, Expression, RowProgram, Value
from fusion_backend.rows.columns import emit_table
from fusion_backend.rows.ir import Emitter, MapBuilder

from ..reading import number


class PixelProgram(Emitter):
    """In float32. `y` is its latest value."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.y = self.value(torch.float32, (ROWS, width))
        self._inputs, self.operands = [self.y], list[Tensor]()

    def operand(self, x: Tensor) -> Value:
        """For a vector, or a matrix with a row for each sample."""
        self.operands.append(x)
        self._inputs.append(self.value(x.dtype, (ROWS, int(x.shape[1])) if x.dim() == 2 else (int(x.numel()),)))
        return self._inputs[-1]

    def map(self, function: Expression | str, *operands: Value | str) -> Value:
        shape = ROWS, max(x.width for x in operands if isinstance(x, Value))
        if isinstance(function, str):
            return self.apply(function, operands, torch.float32, shape)
        code = MapBuilder()
        (result,) = code.inline(function, [x if isinstance(x, str) else code.read(x) for x in operands])
        return self.add(code.instruction({self.value(torch.float32, shape): result}))

    def reduce(self, kind: str, x: Value) -> Value:
        return emit_table(self, x, [range(x.width)], kind) if x.width > 1 else x

    def mean(self, x: Value) -> Value:
        return self.map("mul", self.reduce("sum", x), repr(1 / x.width))

    def normalise(self, centred: Value, variance: Value, call: Call) -> None:
        deviation = self.map("rsqrt", self.map("add", variance, repr(float(number(call.arguments, "eps")))))
        self.y = self.map("mul", centred, deviation)
        for function, name in (("mul", "weight"), ("add", "bias")):
            if call.arguments[name] is not None:
                self.y = self.map(function, self.y, self.operand(call.arguments[name].flatten()))

    def finish(self) -> RowProgram:
        return RowProgram("float32", tuple(self._inputs), tuple(self.instructions), (self.y,))
