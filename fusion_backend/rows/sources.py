"""Where each value of a network comes from."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from ..graph import sizes
from ..index.axes import Axes, extent
from ..index.terms import Holder, Indexed, Term
from ..index.view import View

ENDING = -1  # stands as the layer of the sums and of what follows them


@dataclass(frozen=True)
class Read:
    """A tensor of the graph, with one dim for each group of axes. Reads that give the same tensor are equal."""

    value: Indexed = field(compare=False)
    groups: tuple[Axes, ...] = field(compare=False)
    holder: Holder
    arrangement: Hashable

    @property
    def shape(self) -> tuple[sizes.Size, ...]:
        return tuple(map(extent, self.groups))

    @property
    def along_rows(self) -> bool:
        return len(self.groups) == 2 and bool(self.groups[0])

    @property
    def along_columns(self) -> bool:
        return bool(self.groups and self.groups[-1])

    @property
    def dtype(self) -> torch.dtype:
        """A mask is read as zeros and ones."""
        return torch.float32 if self.holder.meta.dtype == torch.bool else self.holder.meta.dtype


@dataclass(frozen=True, eq=False)
class Product:
    """The formula's output in one layer. A layer of pointwise code alone has one with no stream, which nothing uses."""

    term: Term
    layer: int
    stream: tuple[Source, ...]
    tensors: Mapping[str, Read]
    precision: str
    width: sizes.Size
    eps: float | None = None  # if it is a layer norm in the formula's place

    @property
    def operands(self) -> tuple[Source, ...]:
        return *self.stream, *self.tensors.values()


@dataclass(frozen=True, eq=False)
class Pointwise:
    term: Term
    layer: int | None  # None if it depends on no layer, and is written into each expression that uses it
    function: str
    operands: tuple[Source, ...]


@dataclass(frozen=True, eq=False)
class Sum:
    term: Term
    value: Computed
    kept: str | None  # as for an `Ending`, or None if a side is only partly summed
    layer = ENDING

    @property
    def operands(self) -> tuple[Source, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Count:
    """A number that sizes decide."""

    value: sizes.Size


@dataclass(frozen=True, eq=False)
class Drawn:
    """A dropout's noise, as [rows, width]."""

    view: View


Computed = Product | Pointwise | Sum
Source = Computed | Read | Drawn | Count | str  # or the text of a constant


def new_reads(source: Computed) -> Iterator[Read]:
    """What it reads itself, and not by way of a member."""
    for operand in source.operands:
        if isinstance(operand, Read):
            yield operand
        elif isinstance(operand, Pointwise) and operand.layer is None:
            yield from new_reads(operand)
