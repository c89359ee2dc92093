"""How a chain kernel spreads its work over warps, registers and shared memory."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from fusion_backend.pattern import Gpu

from ..common.sizes import FRAGMENT, ceil_div, fragments_in, power_of_two
from .precision import FRAGMENT_BYTES

WARPS = 8  # of a thread block, unless there is a reason for more
SCHEDULERS = 4  # of a multiprocessor
_UNROLLED = 16  # fragments along a product's sum
_FEWEST_SHARED_TERMS = 4  # such fragments, that twins divide
_RING_BYTES = 64 << 10


@dataclass(frozen=True)
class Layout:
    warp_rows: int
    warp_columns: int
    row_fragments: int  # of each warp
    consumer_warps: int = 0  # that only add to the weight gradients
    resident: bool = False  # weights are copied to shared memory once, and not read from L2 for each tile
    persistent: bool = False  # a thread block takes many tiles
    tight: bool = False  # values take less shared memory, for more barriers
    # In float32, whether shared memory holds factors that are split already. Those take half as much room again.
    split_weights: bool = True
    split_values: bool = True
    blocks_per_sm: int = 1
    packed: bool = False  # weights are first copied into the order in which each warp reads them, and then streamed
    cluster: int = 1  # the thread blocks that share a tile's columns
    twins: int = 1  # the warps that share the terms of a product, and all hold its result
    latency_bound: bool = False  # whether a scheduler has so little to do that a warp's own products have to overlap
    batch: int = 0  # if warpgroups multiply together, the most fragments of terms that they take at a time
    ring_bytes: int = 0  # for their weights, unless those are resident
    short: bool = False  # whether long expressions are called, so that the code fits the instruction cache

    @property
    def owners(self) -> int:
        """The warps that share a row's columns."""
        return self.cluster * self.warp_columns

    @property
    def staging_warps(self) -> int:
        """That only help to copy the weights."""
        return WARPS - self.warp_columns * self.twins if self.resident and self.cluster > 1 else 0

    def ring_fragments(self, fragment_bytes: int) -> int:
        """Of packed weights, that a warp has in shared memory or on their way there."""
        fitting = _RING_BYTES // (2 if self.tight else 1) // (self.warps * fragment_bytes)
        return min(_UNROLLED, max(2, power_of_two(fitting + 1) // 2))

    def shares_terms(self, depth: int) -> bool:
        """Whether twins gain by that, in a step with so many fragments of terms."""
        return self.twins > 1 and depth >= _FEWEST_SHARED_TERMS

    @property
    def twins_bytes(self) -> int:
        """Of one buffer for their sums."""
        return self.warp_columns * self.twins * FRAGMENT_BYTES["float"] * (self.twins > 1)

    def share(self, width: int) -> int:
        """The fragments of a row that a warp has."""
        return ceil_div(fragments_in(width), self.owners)

    @property
    def warps(self) -> int:
        return self.warp_rows * self.warp_columns * self.twins + self.consumer_warps + self.staging_warps

    @property
    def grad_warps(self) -> int:
        return self.consumer_warps or self.warps

    @property
    def grad_registers(self) -> int:
        """Of a thread's 255, for the weight gradients that it keeps from tile to tile."""
        return 160 if self.consumer_warps else 112

    @property
    def branchless(self) -> bool:
        """Whether a tile's code avoids branches and waits, at some cost in instructions and registers.

        The compiler overlaps nothing across those. Here no other work would fill the gap: a scheduler has one warp of
        the grid, with one fragment of rows.
        """
        return self.consumer_warps > 0 and self.row_fragments == 1

    @property
    def tile_rows(self) -> int:
        return self.warp_rows * self.row_fragments * FRAGMENT

    @property
    def row_sums_bytes(self) -> int:
        """That a norm needs, where warps share rows."""
        return 2 * 4 * self.tile_rows * self.owners if self.owners > 1 else 0

    def blocks(self, gpu: Gpu, rows: int) -> int:
        tiles = ceil_div(rows, self.tile_rows)
        return min(tiles, gpu.multiprocessors * self.blocks_per_sm) if self.persistent else tiles * self.cluster

    def ahead(self, width: int, value_bytes: int, weight_bytes: int) -> int:
        """How many fragments along a product's sum a warp has on their way from memory, given an element's size."""
        if self.packed and not value_bytes:
            return 2  # more only makes the code longer
        weight_fragments = 0 if self.resident or self.packed else self.share(width)
        registers = 2 * (self.row_fragments * value_bytes + weight_fragments * weight_bytes)
        spare = 32 if self.resident or self.row_fragments > 2 or self.warps > WARPS else 64  # more would spill
        return max(1, spare // registers) if registers else _UNROLLED if self.latency_bound else 1


class Patch(NamedTuple):
    """The fragments of a weight gradient that one warp sums. `Chain::WeightGrad` computes the same number of copies."""

    down: int
    across: int
    copies: int
    registers: int


def patch_shape(layout: Layout, left: int, right: int) -> Patch:
    """For a weight gradient that is [left, right], or a vector of `left` sums if `right` is 0."""
    rows, columns = (fragments_in(left), fragments_in(right)) if right else (1, fragments_in(left))

    def patches(shape: tuple[int, ...]) -> int:
        return ceil_div(rows, shape[0]) * ceil_div(columns, shape[1])

    shapes = (s for s in product(range(1, rows + 1), range(1, columns + 1)) if patches(s) <= layout.grad_warps)
    down, across = min(shapes, key=lambda shape: (shape[0] * shape[1], sum(shape)))
    copies = max(1, min(layout.grad_warps // patches((down, across)), layout.tile_rows // FRAGMENT))
    return Patch(down, across, copies, down * across * (8 if right else 4))
