"""How a chain kernel spreads its work over warps, registers and shared memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from fusion_backend.pattern import Gpu

from ..common.sizes import FRAGMENT, ceil_div, fragments_in, power_of_two
from .precision import FRAGMENT_BYTES, Precision
from .steps import Step
from .warpgroup import WARPGROUP, has_warpgroups, strip_bytes

_WARPS = 8
SCHEDULERS = 4  # of a multiprocessor
_LARGEST_CLUSTER = 8
_UNROLLED = 16  # fragments along a product's sum
_FEWEST_SHARED_TERMS = 4  # such fragments, that twins divide
_RING_BYTES = 64 << 10
_LONG_WAIT = 3  # steps
_FEWEST_PACKED_PAIRS = 800  # from which on, with few rows, packed weights make up for their launch

# Warpgroups pay from so many pairs of fragments on: for a fragment of rows, and for those of a scheduler.
_FEWEST_PAIRS, _FEWEST_PAIRS_IN_ALL = 48, 128
_VALUE_REGISTERS = 64  # the most that one value may take, beside a product and its sum
_SLOT_BYTES = 64 << 10  # the most for one batch of their weights

# A tile's code is unrolled. Beyond this many instructions, warps wait for them to come from L2.
CACHED_INSTRUCTIONS = 6000
_NORM_INSTRUCTIONS = 40  # for each fragment that it reads
_CALL_INSTRUCTIONS = 26  # of an outlined expression
_LONG_EXPRESSION = 100  # instructions for a fragment, from which on that pays
_BATCH_INSTRUCTIONS = 60  # of a warpgroup, beside those for each fragment
_COLUMN_INSTRUCTIONS = 8  # for each of a lane's reads along a row
_CHEAP_FUNCTIONS = {
    *("add", "sub", "mul", "neg", "abs", "where", "eq", "ne", "lt", "le", "gt", "ge", "detach", "real"),
    *("maximum", "minimum", "clamp", "clamp_min", "clamp_max", "relu", "leaky_relu", "threshold", "hardtanh"),
}
_FUNCTION_INSTRUCTIONS = dict.fromkeys(_CHEAP_FUNCTIONS, 1.5) | {"sin": 24, "cos": 24}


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
        return _WARPS - self.warp_columns * self.twins if self.resident and self.cluster > 1 else 0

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

    def outlines(self, step: Step) -> bool:
        """With few fragments in a warp, calls would save little code."""
        has_many = self.row_fragments * self.share(step.width) >= 4
        return self.short and has_many and not step.column_ops and _expression_instructions(step) >= _LONG_EXPRESSION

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
        spare = 32 if self.resident or self.row_fragments > 2 or self.warps > _WARPS else 64  # more would spill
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


def _roomy_then_tight(*layouts: Layout) -> Iterator[Layout]:
    splits = (True, True), (True, False), (False, False)
    for layout, (weights, values), tight in product(layouts, splits, (False, True)):
        yield replace(layout, tight=tight, split_weights=weights, split_values=values)


def _expression_instructions(step: Step) -> float:
    return 8 * sum(_FUNCTION_INSTRUCTIONS.get(function, 12) for function, _ in step.expression.statements)


def pointwise_instructions(step: Step) -> float:
    """An estimate, for one fragment of its results."""
    column_ops = _COLUMN_INSTRUCTIONS * sum(op.reads for op in step.column_ops)
    lookup = step.lookup.instructions if step.lookup else 0
    return _expression_instructions(step) + _NORM_INSTRUCTIONS * len(step.row_op_inputs) + column_ops + lookup


def _depth(step: Step) -> int:
    """In fragments. A transposed product does not say how deep it is, so its weight is taken to be square."""
    return sum(fragments_in(step.width if x.transposed else x.stop - x.start) for x in step.products)


def _pairs(steps: Sequence[Step]) -> int:
    """Of fragments, that are multiplied for one fragment of rows."""
    return sum(fragments_in(step.width) * _depth(step) for step in steps)


def _instructions(layout: Layout, precision: Precision, step: Step) -> int:
    """An estimate of the step's code."""
    fragment = len(step.results) * precision.cast_instructions + pointwise_instructions(step)
    depth, batches = _depth(step), 0
    if layout.outlines(step):
        fragment += _CALL_INSTRUCTIONS - _expression_instructions(step)
    if layout.batch:  # of which a loop holds one, unless the terms are in registers
        batches = ceil_div(depth, layout.batch) if layout.owners == 1 else len(step.products)
        fragment += 8 * batches * precision.is_split
    else:
        fragment += depth * precision.product_instructions
    return int(layout.row_fragments * layout.share(step.width) * fragment) + batches * _BATCH_INSTRUCTIONS


def tile_instructions(layout: Layout, precision: Precision, steps: Sequence[Step]) -> int:
    return sum(_instructions(layout, precision, step) for step in steps)


def shortened(layout: Layout, precision: Precision, steps: Sequence[Step]) -> Layout:
    return replace(layout, short=tile_instructions(layout, precision, steps) > CACHED_INSTRUCTIONS)


def _resident(precision: Precision, steps: Sequence[Step], shapes: Iterable[tuple[int, int, int, int]]) -> list[Layout]:
    """In the order of the shapes, except that those with too much code come last."""
    layouts = (Layout(*shape, resident=True, persistent=True) for shape in dict.fromkeys(shapes))
    return sorted(layouts, key=lambda x: max(CACHED_INSTRUCTIONS, tile_instructions(x, precision, steps)))


def has_few_rows(gpu: Gpu, rows: int) -> bool:
    """Whether latency counts for more than throughput."""
    return fragments_in(rows) <= 2 * gpu.multiprocessors


def _streamed(gpu: Gpu, precision: Precision, rows: int, steps: Sequence[Step]) -> list[Layout]:
    """The warps split the columns, so that a tile reads each weight once. Taller tiles read them less often."""
    width = max(step.width for step in steps)
    if has_few_rows(gpu, rows):
        tall = (2, 1) if fragments_in(rows) > gpu.multiprocessors else (1,)
        columns = min(_WARPS, fragments_in(width))
        # Such code runs once, at the speed at which it is fetched. More warps with fewer rows each have half as much.
        short = [Layout(tall[0], columns, 1)] if any(step.column_ops for step in steps) else []
        return [*short, *(Layout(1, columns, row_fragments) for row_fragments in tall)]
    columns = ceil_div(fragments_in(width), 2)
    tallest = 8 if not precision.is_split and columns > _WARPS // 2 else 4
    if row_op_inputs := max(len(step.row_op_inputs) for step in steps):  # which stay in registers as floats
        tallest = 4 // row_op_inputs
    heights = (n for n in (8, 4, 2, 1) if n <= tallest and 4 * fragments_in(rows) >= 3 * n * gpu.multiprocessors)
    return [Layout(1, columns, row_fragments, blocks_per_sm=_WARPS // columns) for row_fragments in heights]


def _waiting_values(steps: Sequence[Step]) -> int:
    """How many wide values are read long after their step, as a derivative reads its layers'."""
    born = {x: i for i, step in enumerate(steps) if step.width > FRAGMENT for x in step.results}
    return len({x for i, step in enumerate(steps) for x in step.reads if i - born.get(x, i) > _LONG_WAIT})


def _shallow(gpu: Gpu, rows: int, steps: Sequence[Step]) -> list[Layout]:
    """Values that wait fill shared memory with few rows. So a warp takes one fragment, and a share of the columns.

    If one tile for each multiprocessor covers all rows, that comes first.
    """
    columns = min(SCHEDULERS, fragments_in(max(step.width for step in steps)))
    tall = ceil_div(fragments_in(rows), gpu.multiprocessors)
    return [*([Layout(tall, 2, 1)] if tall <= 5 else []), Layout(_WARPS // columns, columns, 1)]


def plain_layouts(gpu: Gpu, precision: Precision, rows: int, steps: Sequence[Step]) -> Iterator[Layout]:
    """For a chain without weight gradients, the fastest first."""
    width = max(step.width for step in steps)
    if not has_few_rows(gpu, rows):
        yield from _roomy_then_tight(*_shallow(gpu, rows, steps)) if _waiting_values(steps) > 1 else ()
        columns = power_of_two(ceil_div(fragments_in(width), 4))
        most = 8 if precision.is_split else 12 if precision.type == "Tf32" else 16
        warp_rows = max(1, min(most // columns, ceil_div(fragments_in(rows), 2 * gpu.multiprocessors)))
        shapes = [(n, columns, 2, 0) for n in (warp_rows, min(warp_rows, _WARPS // columns))]
        if columns == 1:
            shapes.append((warp_rows, 1, 1, 0))
        yield from _roomy_then_tight(*_resident(precision, steps, shapes), *_streamed(gpu, precision, rows, steps))
        return
    # With a scheduler for each fragment of the columns. Two thread blocks do not make up for their barriers.
    spread = next((x for x in _spread(gpu, rows, steps) if x.warp_columns <= SCHEDULERS), None)
    layouts = [*([spread] if spread and spread.cluster > 2 else []), *_streamed(gpu, precision, rows, steps)]
    if _pairs(steps) >= _FEWEST_PACKED_PAIRS:
        yield from _roomy_then_tight(replace(layouts[0], packed=True))
    yield from _roomy_then_tight(*layouts)


def _value_registers(step: Step) -> int:
    """Of a lane, for a whole row of one of its results."""
    return 2 * fragments_in(step.width) * (4 if step.row_op else max(x.itemsize for x in step.dtypes))


def fills_warpgroups(gpu: Gpu, rows: int, pairs: int) -> bool:
    """Whether the GPU has those, and so many pairs of fragments for each fragment of rows make up for their start."""
    groups = ceil_div(fragments_in(rows), WARPGROUP)
    is_large = pairs >= _FEWEST_PAIRS and pairs * groups >= _FEWEST_PAIRS_IN_ALL * gpu.multiprocessors
    return has_warpgroups(gpu) and is_large and not has_few_rows(gpu, rows)


def warpgroup_layouts(gpu: Gpu, precision: Precision, rows: int, steps: Sequence[Step]) -> Iterator[Layout]:
    """For a chain without weight gradients whose time goes to products, the fastest first."""
    columns, groups = fragments_in(max(step.width for step in steps)), ceil_div(fragments_in(rows), WARPGROUP)
    pointwise = sum(fragments_in(step.width) * pointwise_instructions(step) for step in steps)
    if not fills_warpgroups(gpu, rows, _pairs(steps)) or 2 * _pairs(steps) * precision.product_cycles < pointwise:
        return

    def rounds(count: int) -> int:
        return ceil_div(groups, count * gpu.multiprocessors)

    registers = max(map(_value_registers, steps))
    if registers <= _VALUE_REGISTERS and groups > gpu.multiprocessors * (1 if columns > 4 else 1.5):
        has_room = 2 * registers <= _VALUE_REGISTERS and 6 * rounds(3) <= 5 * rounds(2)  # and fills it
        shape = Layout(WARPGROUP * (3 if has_room else 2), 1, 1, persistent=True)
    elif columns > 4:  # two warpgroups share their rows
        shape = Layout(WARPGROUP, 2, 1, persistent=True)
    else:
        return
    term_bytes = shape.owners * strip_bytes(precision, ceil_div(columns, shape.owners))
    batch = min(8 if precision.is_half and columns <= 8 else 4, _SLOT_BYTES // term_bytes)
    rings = [(batch, 3 * _SLOT_BYTES), (batch, 2 * _SLOT_BYTES), (ceil_div(batch, 2), _SLOT_BYTES + term_bytes)]
    for (terms, ring), split, tight in product([(batch, 0), *rings], (True, False), (False, True)):
        yield replace(shape, resident=not ring, batch=terms, ring_bytes=ring, split_values=split, tight=tight)


def _spread(gpu: Gpu, rows: int, steps: Sequence[Step]) -> list[Layout]:
    """Those in which a tile of one fragment has a thread block or a cluster to itself, the smallest first.

    A cluster of more than two stays within one of the GPU's processing clusters, which leaves some multiprocessors out.
    """
    columns, tiles = fragments_in(max(step.width for step in steps)), fragments_in(rows)
    spare = max(min(2, gpu.multiprocessors // tiles), gpu.multiprocessors * 7 // 8 // tiles, 1)
    sizes = range(min(spare, columns, _LARGEST_CLUSTER if gpu.architecture >= 90 else 1), 0, -1)
    clusters = {ceil_div(columns, size): size for size in sizes}
    return [Layout(1, min(own, _WARPS), 1, cluster=n, latency_bound=True) for own, n in reversed(clusters.items())]


def looping_layouts(gpu: Gpu, rows: int, steps: Sequence[Step]) -> Iterator[Iterator[Layout]]:
    """For a chain that runs many turns on few rows, which pays for copying its weights.

    An estimate has to choose among these kinds. Of each, the fastest comes first.
    """
    tall = Layout(1, min(_WARPS, fragments_in(max(step.width for step in steps))), 2, latency_bound=True)
    for each in _spread(gpu, rows, steps) if fragments_in(rows) <= gpu.multiprocessors else [tall]:
        has_twins = each.row_fragments == 1 and each.owners > 1 and each.warp_columns < SCHEDULERS
        twins = {1, SCHEDULERS // each.warp_columns if has_twins else 1}
        yield from (_roomy_then_tight(replace(each, resident=True, twins=n)) for n in twins)
        yield _roomy_then_tight(replace(each, packed=True))
        yield _roomy_then_tight(each)


def accumulating_layouts(gpu: Gpu, precision: Precision, rows: int, steps: Sequence[Step]) -> Iterator[Layout]:
    """For a chain that keeps its weight gradients in registers, the fastest first."""
    width = max(step.width for step in steps)
    shapes = [(8, 1, 2, 0)] if width <= 2 * FRAGMENT else []
    shapes += [(4, 1, 1, 4)] if precision.is_split else [(4, 1, 2, 4), (8, 1, 1, 0), (4, 2, 2, 0)]
    shapes += [(4, 2, 1, 0), (2, 4, 2, 0), (2, 4, 1, 0), (1, 8, 2, 0), (1, 8, 1, 0)]
    for layout in _resident(precision, steps, shapes):
        fills_gpu = layout.tile_rows == FRAGMENT or rows >= layout.tile_rows * gpu.multiprocessors // 2
        if fills_gpu and fragments_in(width) <= 4 * layout.warp_columns:
            yield from _roomy_then_tight(layout)
