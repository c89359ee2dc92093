"""Where a step's results go that are reduced across the rows. To a kernel, each sink is a matrix that it stores to."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from fusion_backend.pattern import CUDA_TYPES, Config, Gpu, Instruction, Launch, Value, Work
from fusion_backend.rows.across import scattered

from ..common.sizes import FRAGMENT, ceil_div, fragments_in
from ..common.tensors import scratch
from .source import Source

MOST_PARTS = 1024  # of a group, which one thread reduces
FOLDS = {"max": "Max", "min": "Min", "logsumexp": "LogSumExp"}  # with their names in the kernels

_THREADS = 256
_ROUNDS = 4  # of a thread that only streams through a table
_PARTS_AHEAD, _ROUND_CYCLES = 8, 600.0


class Sink(Protocol):
    @property
    def value(self) -> Value: ...

    def printed(self, source: Source, rows: range) -> str:
        """For some of the op's rows. The first is the first of a fragment."""

    def stores(self, gpu: Gpu) -> float:
        """The plain stores of a fragment that take as long as giving it one."""


@dataclass(frozen=True)
class RowSum:
    """Sums in `parts` that add up along the last dim. Each part comes from one fragment."""

    value: Value
    kept: str  # "rows" or "columns" for a sum of each, or "" for one sum
    parts: Tensor

    @staticmethod
    def kept_by(total: Value) -> str:
        return "rows" if total.has_rows else "columns" if total.shape else ""

    @staticmethod
    def shape(kept: str, rows: int, width: int) -> tuple[int, ...]:
        down, across = fragments_in(rows), fragments_in(width)
        # A size that may be 1 or more would cost a guard, so a row of fragments has at least two parts of one sum.
        return {"": (down * max(across, 2),), "rows": (rows, across), "columns": (width, down)}[kept]

    def printed(self, source: Source, rows: range) -> str:
        earlier = self.shape(self.kept, rows.start, self.value.width)
        parts = self.parts[:, earlier[1] :] if self.kept == "columns" else self.parts[earlier[0] :]
        kind = f"RowSum<Kept::k{self.kept.title() or 'Nothing'}, {self.value.width}>"
        return source.struct(kind, parts, parts.stride(0), len(rows))

    def stores(self, gpu: Gpu) -> float:
        return 0


@dataclass(frozen=True)
class RowFold:
    """A `fold` of each row, in a part for each fragment."""

    value: Value
    kind: str
    parts: Tensor

    def printed(self, source: Source, rows: range) -> str:
        return source.struct(f"RowFold<{FOLDS[self.kind]}, {self.value.width}>", self.parts[rows.start :], len(rows))

    def stores(self, gpu: Gpu) -> float:
        return 0


@dataclass(frozen=True)
class _ByIndex:
    value: Value
    kind: str
    table: Tensor
    index: Tensor
    wraps: bool

    def printed(self, source: Source, rows: range) -> str:
        places, arguments = source.listed(self.index[rows.start : rows.stop], self.wraps)
        kind = f"ByIndex<{self.kind.title()}, {self.table.shape[1]}, {places}>"
        return f"{source.struct(kind, self.table, len(self.table), *arguments)}.writer()"

    def stores(self, gpu: Gpu) -> float:
        """An atomic for each element sends each of the table's sectors four times."""
        has_packets = self.kind == "sum" and gpu.architecture >= 90
        return 4 / math.gcd(4, self.table.shape[1]) if has_packets else 4


@dataclass(frozen=True)
class _ByGroup:
    value: Value
    kind: str
    parts: Tensor
    rows: int  # of each part
    marks: bool

    def printed(self, source: Source, rows: range) -> str:
        arguments = self.kind.title(), CUDA_TYPES[self.parts.dtype], self.value.width, self.rows, int(self.marks)
        kind = f"ByGroup<{', '.join(map(str, arguments))}>"
        return source.struct(kind, self.parts[rows.start // self.rows : rows.stop // self.rows], len(rows))

    def stores(self, gpu: Gpu) -> float:
        return 1 + self.marks


@dataclass(frozen=True)
class _RowMoments:
    value: Value
    table: Tensor
    rows: int  # for each of the table's

    def printed(self, source: Source, rows: range) -> str:
        kind = f"RowMoments<Kept::k{'Rows' if self.rows == 1 else 'Columns'}, {self.value.width}>"
        return source.struct(kind, self.table[rows.start // self.rows :], len(rows))

    def stores(self, gpu: Gpu) -> float:
        return 1


class Reduction(NamedTuple):
    sinks: list[Sink]
    before: list[Launch]
    after: list[Launch]


def by_index(each: Instruction, operands: list[Tensor], table: Tensor) -> Reduction:
    """For an `index_reduce`."""
    kind, wraps = each.get("kind"), bool(each.get("wraps"))
    pairs = zip(scattered(each.operands), scattered(operands), strict=True)
    sinks: list[Sink] = [_ByIndex(x, kind, table, index, wraps) for (x, _), (_, index) in pairs]
    last = (
        [] if kind == "sum" else [_writing(table, f"FromKeys<{kind.title()}>", table, empty=float(each.get("empty")))]
    )
    return Reduction(sinks, [_writing(table, "Cleared", None)], last)


def by_group(each: Instruction, operands: list[Tensor], table: Tensor) -> Reduction:
    """For a `group_reduce`. A group that is not within one fragment is left in parts."""
    (x,), kind, count = each.operands, each.get("kind"), parts_of(each)
    parts = table if count == 1 else scratch(count * len(table), x.width)
    last = [] if count == 1 else [_writing(table, f"FromParts<{kind.title()}, {x.width}, {count}>", parts, count)]
    return Reduction([_ByGroup(x, kind, parts, each.get("size") // count, bool(each.get("marks")))], [], last)


def parts_of(each: Instruction) -> int:
    """Of each group of a `group_reduce`."""
    size: int = each.get("size")
    return size // math.gcd(size, FRAGMENT)


def by_moments(each: Instruction, operands: list[Tensor], table: Tensor) -> Reduction:
    return Reduction([_RowMoments(each.operands[0], table, each.get("size"))], [], [])


REDUCTIONS = {"index_reduce": by_index, "group_reduce": by_group, "moments": by_moments}


def _writing(table: Tensor, element: str, source: Tensor | None, parts: int = 1, empty: float = 0.0) -> Launch:
    rounds = _ROUNDS if parts == 1 else 1
    config = Config(table.numel(), source, table, empty)
    config.define(kThreads=_THREADS, kRounds=rounds, Output=table.dtype, Element=element)
    kernel, blocks = config.kernel("rows/table.cu", "linear_table"), ceil_div(table.numel(), rounds * _THREADS)
    return Launch(kernel, (blocks,), _THREADS, config.arguments, work=Work(_ROUND_CYCLES * parts / _PARTS_AHEAD))
