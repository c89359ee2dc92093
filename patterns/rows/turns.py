"""Writes the loop of a chain kernel that runs a scan. Its carries stay in registers from the first turn to the last."""

import struct
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Value
from fusion_backend.rows.scan import STREAMS, Carry

from .layout import Layout
from .source import Source

_AHEAD_REGISTERS = 64


@dataclass(frozen=True)
class Loop:
    """The chain's `values` are those of the turn at place 0, and for a carry the one that it starts from.

    Without carries, each turn has thread blocks of its own, along the grid's third dim.
    """

    turns: int
    reverse: bool
    strides: Mapping[int, int]  # from one place to the next, for the values that have one in each
    carries: Sequence[Carry]
    zeroed: Collection[int]
    constants: Mapping[int, Sequence[float]]
    finals: Mapping[int, Tensor]

    @property
    def parallel_turns(self) -> int:
        return 1 if self.carries else self.turns


class TurnWriter:
    """Gives the code that differs in a loop. That of a turn calls its place `turn`."""

    def __init__(self, loop: Loop, layout: Layout, values: Mapping[int, Tensor], source: Source) -> None:
        self._loop, self._layout, self._source, self._turns = loop, layout, source, source.number(loop.turns)
        self._before = [self._entering(x, values[x.number]) for x, _ in loop.carries]
        self._fetches: list[str] = []
        self._spare = _AHEAD_REGISTERS if loop.carries and layout.latency_bound else 0

    def around(self, turn: Sequence[str]) -> list[str]:
        if not self._loop.carries:
            return ["const int turn = blockIdx.z;", *turn]
        first, last = (f"int({self._turns}) - 1", "0")[:: 1 if self._loop.reverse else -1]
        step = "turn - 1" if self._loop.reverse else "turn + 1"
        leaving = (f"carry{a.number} = v{b.number};" for a, b in self._loop.carries)
        lines = (
            f"const int next = turn == {last} ? turn : {step};",
            *turn,
            *leaving,
            "if (next == turn) break;",
            "turn = next;",
        )
        return [
            f"int turn = {first};",
            *self._before,
            "#pragma unroll 1",
            "while (true) {",
            *(f"  {x}" for x in lines),
            "}",
        ]

    def at_hand(self, value: int, tensor: Tensor) -> str | None:
        """The code for an operand that a step need not wait for: a constant, a carry, or one from an earlier fetch.

        As far as there are registers, what is the same in all turns is fetched once, and all else a turn ahead.
        """
        width = tensor.shape[1]
        if numbers := self._loop.constants.get(value):
            table = self._source.table(struct.unpack(f"{len(numbers)}i", struct.pack(f"{len(numbers)}f", *numbers)))
            return f"Layout::filled<{width}>(__int_as_float({table}[turn]))"
        if any(x.number == value for x, _ in self._loop.carries):
            return f"carry{value}"
        down, across = (2 * self._layout.row_fragments if tensor.stride(0) else 1), 4 * self._layout.share(width)
        if self._spare < down * across:
            return None
        self._spare -= down * across
        name, matrix = f"ahead{len(self._before)}", self.matrix(value, tensor, batch=0)
        self._before.append(f"auto {name} = c.fetch<{width}>({matrix});")
        if value in self._loop.strides:
            self._fetches.append(f"{name} = c.fetch<{width}>({matrix.replace('(turn', '(next')});")
        return name

    def fetches(self) -> list[str]:
        """For the next turn, of the operands that the step has just used."""
        lines, self._fetches = self._fetches, []
        return lines

    def matrix(self, value: int, tensor: Tensor, batch: int | None = None) -> str:
        if not (stride := self._loop.strides.get(value)):
            return self._source.matrix(tensor, batch)
        return f"{self._source.matrix(tensor, batch, stride)}.shifted(turn * {self._source.number(stride)})"

    def noise(self, rng: str) -> str:
        return f"{rng}.shifted(turn * {STREAMS})"

    def final(self, value: int, width: int) -> list[str]:
        """Stores it in the last turn, if that is wanted."""
        if value not in self._loop.finals:
            return []
        last, matrix = (
            "0" if self._loop.reverse else f"{self._turns} - 1",
            self._source.matrix(self._loop.finals[value], 0),
        )
        return [f"if (turn == {last}) c.put<{width}>({matrix}, v{value});"]

    def _entering(self, x: Value, tensor: Tensor) -> str:
        is_zero = x.number in self._loop.zeroed
        given = f"Layout::filled<{x.width}>(0)" if is_zero else f"c.fetch<{x.width}>({self._source.matrix(tensor, 0)})"
        return f"auto carry{x.number} = c.cast<{CUDA_TYPES[x.dtype]}, {x.width}>({given});"
