"""One layer of `nn.RNN`, `nn.GRU` or `nn.LSTM` in one direction, as a scan."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .fuse import fuse_maps
from .ir import ROWS, Emitter, RowProgram, Shape, Value
from .scan import Carry, Scan


class Layer(NamedTuple):
    kind: str  # the name of its ATen op
    inputs: int
    hidden: int
    has_biases: bool
    projection: int = 0  # the width that an LSTM's result is projected to


def cell_scan(layer: Layer, turns: int, reverse: bool, dtype: torch.dtype, precision: str) -> Scan:
    """It takes the sequence, the states, and the parameters in PyTorch's order. It gives the states and the results."""
    (gates, cell), writer = _CELLS[layer.kind], _Writer(dtype)
    width, wide = layer.projection or layer.hidden, gates * layer.hidden
    x, h = writer.input(ROWS, layer.inputs), writer.input(ROWS, width)
    states = [h, *([writer.input(ROWS, layer.hidden)] if layer.kind == "lstm" else [])]
    weights = writer.input(wide, layer.inputs), writer.input(wide, width)
    biases = [writer.input(wide) if layer.has_biases else None for _ in weights]
    given, held = map(writer.linear, (x, h), weights, biases)
    new = cell(writer, given, held, *states)
    if layer.projection:
        new[0] = writer.linear(new[0], writer.input(width, layer.hidden))
    leaving = tuple(writer.cast(y, dtype) for y in new)
    body = fuse_maps(RowProgram(precision, tuple(writer.inputs), tuple(writer.instructions), leaving))
    carries = tuple(map(Carry, states, leaving))
    return Scan(body, turns, carries, (x,), finals=leaving, stacks=leaving[:1], reverse=reverse).renumbered()


class _Writer(Emitter):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.inputs: list[Value] = []
        self._dtype, self._inner = dtype, torch.promote_types(dtype, torch.float32)

    def __call__(self, function: str, *operands: Value) -> Value:
        return self.apply(function, operands, self._inner, operands[0].shape)

    def input(self, *shape: int | str) -> Value:
        self.inputs.append(self.value(self._dtype, shape))
        return self.inputs[-1]

    def linear(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        y = self.emit("matmul", [weight, x], self._inner, (ROWS, weight.shape[0]))
        return self("add", y, bias) if bias else self.cast(y, y.dtype)

    def chunk(self, x: Value, count: int) -> Sequence[Value]:
        shape: Shape = ROWS, x.width // count
        return [self.emit("slice", [x], x.dtype, shape, start=i * x.width // count) for i in range(count)]


def _lstm(f: _Writer, given: Value, held: Value, h: Value, c: Value) -> list[Value]:
    entry, forget, new, out = f.chunk(f("add", given, held), 4)
    c = f("add", f("mul", f("sigmoid", forget), c), f("mul", f("sigmoid", entry), f("tanh", new)))
    return [f("mul", f("sigmoid", out), f("tanh", c)), c]


def _gru(f: _Writer, given: Value, held: Value, h: Value) -> list[Value]:
    *gates, (x, y) = zip(f.chunk(given, 3), f.chunk(held, 3), strict=True)
    reset, update = (f("sigmoid", f("add", *pair)) for pair in gates)
    new = f("tanh", f("add", x, f("mul", reset, y)))
    return [f("add", new, f("mul", update, f("sub", h, new)))]


# With the number of gates.
_CELLS: dict[str, tuple[int, Callable[..., list[Value]]]] = {
    "lstm": (4, _lstm),
    "gru": (3, _gru),
    "rnn_tanh": (1, lambda f, given, held, h: [f("tanh", f("add", given, held))]),
    "rnn_relu": (1, lambda f, given, held, h: [f("relu", f("add", given, held))]),
}
KINDS = tuple(_CELLS)
