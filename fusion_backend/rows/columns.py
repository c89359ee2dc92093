"""The ops that move values along a row, and reduce them there.

A `take` and a `reduce` are both a table, which lists for each column of the result the columns that it is made from.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph import sizes
from .ir import ROWS, Emitter, Instruction, Value

Table = Sequence[Sequence[int]]

WIDEST = sizes.WIDEST  # of the values that they read and give
MAX_PIECES = 8  # of a concat that a layer reads as they are. Each is padded, so more are better joined first.
NO_COLUMN = -1

# Each with the result for no columns. Unlike 0, -0 leaves every number as it is.
REDUCTIONS = {"sum": -0.0, "prod": 1.0, "max": -torch.inf, "min": torch.inf}


class Runs(NamedTuple):
    """A table in which each list counts up from a start, by the same step."""

    starts: tuple[int, ...]
    counts: tuple[int, ...]
    step: int

    @staticmethod
    def of(each: Instruction) -> "Runs":
        if each.op == "reduce":
            return Runs(each.get("starts"), each.get("counts"), each.get("step"))
        columns = each.get("columns")
        return Runs(tuple(max(x, 0) for x in columns), tuple(int(x != NO_COLUMN) for x in columns), 1)

    @property
    def table(self) -> Table:
        return [range(x, x + n * self.step, self.step) for x, n in zip(self.starts, self.counts, strict=True)]


def progressions(numbers: Sequence[int], shortest: int = 1) -> Iterator[tuple[int, int, int]]:
    """Cuts the numbers into stretches with one step, and gives the first, the step and the count of each."""
    while numbers:
        first, step = numbers[0], numbers[1 % len(numbers)] - numbers[0]
        count = next((i for i, x in enumerate(numbers) if x != first + i * step), len(numbers))
        count = count if count >= shortest else 1
        yield first, step, count
        numbers = numbers[count:]


def transposed(table: Table, width: int) -> Table:
    """For each of so many columns, those of the result that it goes into."""
    found: list[list[int]] = [[] for _ in range(width)]
    for column, sources in enumerate(table):
        for source in sources:
            found[source].append(column)
    return found


def emit_table(emitter: Emitter, x: Value, table: Table, kind: str = "sum", detached: bool = False) -> Value:
    """Reduces the columns in each list. No gradient passes through a `detached` result."""
    shape = ROWS, len(table)
    if kind == "sum" and all(len(sources) < 2 for sources in table):
        return emitter.emit("take", [x], x.dtype, shape, columns=tuple(next(iter(s), NO_COLUMN) for s in table))
    table = list(map(sorted, table))
    steps = {b - a for sources in table for a, b in pairwise(sources)}
    if len(steps) > 1 or 0 in steps:  # so the columns are first put side by side
        x = emitter.cast(emit_table(emitter, x, [[source] for sources in table for source in sources]), x.dtype)
        places = iter(range(x.width))
        table, steps = [[next(places) for _ in sources] for sources in table], {1}
    runs = Runs(tuple(next(iter(s), 0) for s in table), tuple(map(len, table)), min(steps, default=1))
    dtype = torch.promote_types(x.dtype, torch.float32)
    return emitter.emit("reduce", [x], dtype, shape, kind=kind, **runs._asdict(), detached=detached or None)


def table_fits(each: Instruction, y: Value, x: Value) -> bool:
    runs = Runs.of(each)
    inside = all(0 <= column < x.width for sources in runs.table for column in sources)
    return inside and len(runs.starts) == y.width and runs.step > 0 and each.get("kind", "sum") in REDUCTIONS


def index_fits(each: Instruction, whole: Value, picked: Value, index: Value) -> bool:
    """For a `gather` from the `whole`, or a `scatter` into it."""
    starts, size, step = map(each.get, ("starts", "size", "step"))
    inside = size > 0 and step > 0 and all(0 <= x < whole.width - (size - 1) * step for x in starts)
    return inside and picked.width == index.width == len(starts)


def reduce(each: Instruction, x: Tensor) -> Tensor:
    kind, runs = each.get("kind", "sum"), Runs.of(each)
    longest = max(1, *runs.counts)
    starts, counts = (_tensor(numbers, x.device)[:, None] for numbers in runs[:2])
    steps = torch.arange(longest, device=x.device)
    places = (starts + steps * runs.step).where(steps < counts, NO_COLUMN)
    terms = torch.nn.functional.pad(x, (0, 1), value=REDUCTIONS[kind])[:, places]
    function: Any = getattr(torch, {"max": "amax", "min": "amin"}.get(kind, kind))
    y: Tensor = terms[..., 0] if longest == 1 else function(terms, 2)
    return y.detach() if each.get("detached") else y


def gather(each: Instruction, x: Tensor, index: Tensor) -> Tensor:
    return x.gather(1, _places(each, index))


def scatter(each: Instruction, x: Tensor, index: Tensor) -> Tensor:
    return x.new_zeros(len(x), each.result.width).scatter_add(1, _places(each, index), x)


def _places(each: Instruction, index: Tensor) -> Tensor:
    """An index that is out of range becomes one that PyTorch refuses."""
    places = _tensor(each.get("starts"), index.device) + index.long() * each.get("step")
    return places.where((index >= 0) & (index < each.get("size")), NO_COLUMN)


def _tensor(numbers: Sequence[int], device: torch.device) -> Tensor:
    """It is computed, since a pattern's rewrite may run the interpreter, and cannot hold a constant tensor."""
    return torch.cat(
        [first + step * torch.arange(count, device=device) for first, step, count in progressions(numbers)]
    )
