"""What other families ask of the row kernels. None of it is differentiable."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusion_backend.pattern import ROWS, RowProgram, Value
from fusion_backend.rows.ir import Emitter
from fusion_backend.rows.text import recipe

from ..common.sizes import fragments_in
from . import ops
from .ops import LINEAR
from .policy import FRAGMENTS_TO_FILL_GPU, LONG_SUM


class Sum(NamedTuple):
    """`left.T @ right`, or `left.sum(0)` without `right`. It gets the dtype and the layout of `like`."""

    like: Any  # a tensor; without `right`, its dtype will do
    left: Tensor
    right: Tensor | None = None


class _Call(Emitter):
    def __init__(self) -> None:
        super().__init__()
        self._inputs: dict[int, tuple[Value, Tensor]] = {}

    def input(self, x: Tensor, by_rows: bool = True) -> Value:
        if id(x) not in self._inputs:
            shape = (ROWS, int(x.shape[1])) if by_rows else tuple(map(int, x.shape))
            self._inputs[id(x)] = self.value(x.dtype, shape), x
        return self._inputs[id(x)][0]

    def run(self, op: Any, precision: str, rows: int, outputs: Sequence[Value]) -> list[Tensor]:
        values, tensors = zip(*self._inputs.values(), strict=True)
        program = RowProgram(precision, values, tuple(self.instructions), tuple(outputs))
        return ops.call(op, tensors, [rows], recipe(program))


def product(precision: str, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`."""
    rows, (outputs, depth), call = x.shape[0], map(int, weight.shape), _Call()
    if (
        isinstance(rows, int)
        and depth > LONG_SUM
        and fragments_in(rows) * fragments_in(outputs) < FRAGMENTS_TO_FILL_GPU
    ):
        # Only an outer sum spreads its terms over thread blocks. Its copies take at most half the memory of x.
        spread, splits = _Call(), max(1, depth // (2 * outputs))
        factors = spread.input(x.T), spread.input(weight.T)
        total = spread.emit("outer_sum", factors, torch.float32, (rows, outputs), most_splits=splits)
        y = call.input(spread.run(LINEAR.backward, precision, depth, [total])[0])
    else:
        factor = call.input(x)
        y = call.emit("matmul", [call.input(weight, by_rows=False), factor], torch.float32, (ROWS, outputs))
    y = call.cast(y, dtype) if bias is None else call.apply("add", [y, call.input(bias, by_rows=False)], dtype, y.shape)
    return call.run(LINEAR.forward, precision, rows, [y])[0]


def sums(precision: str, wanted: Sequence[Sum]) -> list[Tensor]:
    """Sums over the same rows, side by side."""
    call, outputs = _Call(), []
    for like, left, right in wanted:
        factors = [call.input(x) for x in (left, right) if x is not None]
        layout = {"column_major": True} if right is not None and like.stride(0) < like.stride(1) else {}
        shape = tuple(x.width for x in factors)
        outputs.append(call.emit("outer_sum", factors, getattr(like, "dtype", like), shape, **layout))
    return call.run(LINEAR.backward, precision, wanted[0].left.shape[0], outputs) if wanted else []
