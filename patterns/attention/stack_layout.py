"""How an encoder kernel shares its work. cuda_kernels/attention/rows.cuh and branch.cuh explain the words."""

from collections.abc import Sequence
from typing import NamedTuple

from fusion_backend.pattern import Gpu

from ..common.sizes import FRAGMENT, ceil_div, fragments_in
from ..rows.precision import FINE_FLOAT32, FRAGMENT_BYTES, PRECISIONS, Precision
from .heads import PARTS
from .stack import Stack, Sublayer

WARPS = 8
_MAX_CLUSTER = 8
_MAX_ROW_FRAGMENTS = 4
_STREAMING_COST = 2  # of a tile's weights, in row fragments of products


class Layout(NamedTuple):
    precision: Precision
    row_fragments: int
    cluster: int
    chunks: tuple[int, ...]  # for each sublayer of a layer, the units in one
    shared_bytes: int

    @property
    def ahead(self) -> int:
        """The fragments of weights that a warp has on their way for each product, without running out of registers."""
        return 4 if self.precision.is_split or self.row_fragments > 2 else 8


def tiles(stack: Stack, batch: int, row_fragments: int) -> int:
    """A tile holds whole groups, and a group is the fewest fragments that hold a sequence, with as many as fit."""
    group_fragments = fragments_in(stack.tokens)
    return ceil_div(batch, group_fragments * FRAGMENT // stack.tokens * (row_fragments // group_fragments))


def units(kind: Sublayer, mixed: int) -> tuple[int, int]:
    """Their number, and the size of each."""
    return kind.heads[:2] if kind.heads else (fragments_in(mixed), FRAGMENT)


def _unit_bytes(kind: Sublayer, precision: Precision, backward: bool) -> int:
    """For each row fragment."""
    if kind.heads is None and backward:
        return kind.parts * precision.fragment_bytes
    if kind.heads is None:
        return precision.fragment_bytes + (kind.parts * FRAGMENT_BYTES["float"] if kind.parts > 1 else 0)
    plain = FRAGMENT_BYTES["float"] // (1 if kind.heads.scores.precision == "float32" else 2)
    expanding, contracting = (PARTS if kind.heads.rotation else 1, PARTS) if backward else (PARTS, 1)
    return fragments_in(kind.heads.size) * (expanding * plain + contracting * precision.fragment_bytes)


def choose_layout(
    gpu: Gpu, stack: Stack, batch: int, width: int, mixed: Sequence[int], backward: bool
) -> Layout | None:
    """None if even one sequence and one head at a time do not fit in shared memory."""
    group_fragments, counts = (
        fragments_in(stack.tokens),
        [units(*x)[0] for x in zip(stack.sublayers, mixed, strict=True)],
    )
    groups = tiles(stack, batch, group_fragments)

    def fitted(row_fragments: int, cluster: int, precision: Precision) -> Layout | None:
        floats = (1 + (cluster > 1)) * FRAGMENT * (fragments_in(width) * FRAGMENT + 8)
        fixed = row_fragments * (4 * floats + fragments_in(width) * precision.fragment_bytes)
        sizes, chunks = [row_fragments * _unit_bytes(kind, precision, backward) for kind in stack.sublayers], []
        for kind, count, size in zip(stack.sublayers, counts, sizes, strict=True):
            own, room = ceil_div(count, cluster), (gpu.shared_bytes - fixed) // size
            if room < 1:
                return None
            chunk = ceil_div(own, ceil_div(own, room))
            if chunk < own and not kind.heads and room >= WARPS:  # so that every warp has as many columns
                chunk = min(ceil_div(chunk, WARPS), room // WARPS) * WARPS
            chunks.append(chunk)
        middle = max(chunk * size for chunk, size in zip(chunks, sizes, strict=True))
        return Layout(precision, row_fragments, cluster, tuple(chunks), fixed + middle)

    # A cluster stays within one of the GPU's processing clusters, which leaves some multiprocessors out.
    spare = min(_MAX_CLUSTER, max(counts), gpu.multiprocessors * 7 // 8 // (groups or 1))
    precision = PRECISIONS[stack.precision]
    if gpu.architecture >= 90 and spare > 1:
        # Products then take little of the time, so float32 can have the finer ones.
        for choice in (FINE_FLOAT32, precision) if precision.is_split else (precision,):
            if layout := fitted(group_fragments, 1 << spare.bit_length() - 1, choice):
                return layout

    def cost(layout: Layout) -> int:
        waves = ceil_div(tiles(stack, batch, layout.row_fragments), gpu.multiprocessors)
        return waves * (_STREAMING_COST + layout.row_fragments)

    heights = range(group_fragments, _MAX_ROW_FRAGMENTS + 1, group_fragments)
    return min(filter(None, (fitted(n, 1, precision) for n in heights)), key=cost, default=None)
