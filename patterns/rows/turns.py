"""Writes the loop of a chain kernel that runs a scan. Its carries stay in registers from the first turn to the last."""

import struct
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES
from fusion_backend.rows.scan import STREAMS, Carry

from .source import Source


@dataclass(frozen=True)
class Loop:
    """The chain's `values` are those of the turn at place 0, and for a carry the one that it starts from.

    Without carries, each turn has thread blocks of its own, along the grid's second dim.
    """

    turns: int
    reverse: bool
    strides: Mapping[int, int]  # from one place to the next, for the values that have one in each
    carries: Sequence[Carry]
    zeroed: Collection[int]
    constants: Mapping[int, Sequence[float]]
    finals: Mapping[int, Tensor]

    @property
    def serial_turns(self) -> int:
        return self.turns if self.carries else 1

    @property
    def parallel_turns(self) -> int:
        return 1 if self.carries else self.turns


class TurnWriter:
    """Gives the code that differs in a loop. That between `opening` and `closing` calls the present place `turn`."""

    def __init__(self, loop: Loop, source: Source) -> None:
        self._loop, self._source, self._turns = loop, source, source.number(loop.turns)

    def opening(self, values: Mapping[int, Tensor]) -> list[str]:
        loop, lines = self._loop, []
        for x, _ in loop.carries:
            given = f"Layout::zero<{x.width}>()"
            if x.number not in loop.zeroed:
                given = f"c.fetch<{x.width}>({self._source.matrix(values[x.number], batch=0)})"
            lines.append(f"auto carry{x.number} = c.cast<{CUDA_TYPES[x.dtype]}, {x.width}>({given});")
        if not loop.carries:
            return ["const int turn = blockIdx.y;"]
        turns = f"{self._turns} - 1; turn >= 0; --turn" if loop.reverse else f"0; turn < {self._turns}; ++turn"
        return [*lines, "#pragma unroll 1", f"for (int turn = {turns}) {{"]

    def closing(self) -> list[str]:
        carries = self._loop.carries
        return [*(f"carry{a.number} = v{b.number};" for a, b in carries), *["}"] * bool(carries)]

    def on_chip(self, value: int, width: int) -> str | None:
        """The code for a value that is in no tensor."""
        if numbers := self._loop.constants.get(value):
            table = self._source.table(struct.unpack(f"{len(numbers)}i", struct.pack(f"{len(numbers)}f", *numbers)))
            return f"Layout::filled<{width}>(__int_as_float({table}[turn]))"
        return f"carry{value}" if any(x.number == value for x, _ in self._loop.carries) else None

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
