"""A pattern that takes row programs, and what it is told about one region of a graph."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...graph.sizes import Size
from ..ir import RowProgram, Value
from ..ops import OPS
from ..pairs.interaction import PairsRewrite
from ..scan import Scan


@dataclass(frozen=True)
class Region:
    """A part of a graph in which rows do not meet, except in sums at its end."""

    program: RowProgram  # with its maps fused
    sizes: tuple[Size, ...]  # the number of rows, and then any that `size` instructions read. They may be symbolic.
    device: torch.device
    requires_grad: frozenset[Value]
    normal: frozenset[Value]  # the inputs that the model draws from a standard normal distribution
    scan: Scan | None = None  # if the region is a loop. The program is then its body.
    may_save: bool = False  # whether the graph saves much anyway, for a fused loop or for pairwise products

    @property
    def rows(self) -> Size:
        return self.sizes[0]


class Bag(NamedTuple):
    """A call of `embedding_bag`. Each sum starts at one of the `offsets` into the `places`, and ends at the next."""

    table: Tensor
    places: Tensor
    offsets: Tensor
    weights: Tensor | None  # for each place, with no gradient
    averages: bool
    padding: int | None  # the row that is left out, which may count from the end


@dataclass(frozen=True)
class NetworkPattern:
    """A fusion of any number of layers, with what lies between them and the sums that follow.

    `check(region)` gives the reason why the region cannot be fused as one, or None. It is asked again for each layer
    that could join, and a layer that it refuses starts a region of its own.

    `slower(region)` gives the reason why Inductor would do as well, or None. Only `fuse="auto"` asks.

    `rewrite(region, inputs)` is traced. It gets a tensor for each of the program's inputs, and gives one for each
    output. Where the model passes no gradient to an input, it must not pass one either, not even zeros.

    A region ends before what would need an op that is not among the `ops`. It belongs to the first of the
    `subfamilies` whose function says so, or else to `family`. With `ensembles`, its program may be an ensemble's.
    With `loops`, it may have a `scan`, whose inputs and outputs are then those of the rewrite.
    With `pairs`, it also takes the pairwise products of each sample's vectors, and that function rewrites them.
    With `bags`, it takes calls of `embedding_bag` whose tables have one width, and that function gives their sums.
    """

    family: str
    check: Callable[[Region], str | None]
    rewrite: Callable[[Region, Sequence[Tensor]], Sequence[Tensor]]
    slower: Callable[[Region], str | None] = lambda region: None
    ops: Collection[str] = frozenset(OPS)
    subfamilies: Mapping[str, Callable[[Region], bool]] = field(default_factory=dict, hash=False)
    ensembles: bool = False
    loops: bool = False
    pairs: PairsRewrite | None = None
    bags: Callable[[Sequence[Bag]], Sequence[Tensor]] | None = None

    def __post_init__(self) -> None:
        if not callable(self.check):
            raise TypeError("a NetworkPattern takes a family, a check and a rewrite, and no formula. See CHANGELOG.md")
        if unknown := set(self.ops) - OPS.keys():
            raise ValueError(f"row programs have no op {min(unknown)!r}, only {', '.join(OPS)}")

    def family_of(self, region: Region) -> str:
        return next((name for name, has in self.subfamilies.items() if has(region)), self.family)
