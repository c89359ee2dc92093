"""Lists the layouts that suit a chain, the fastest first. It takes the first in which it fits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from fusion_backend.pattern import Gpu

from ..common.sizes import FRAGMENT, ceil_div, fragments_in, power_of_two
from .code_size import CACHED_INSTRUCTIONS, fragment_pairs, pointwise_instructions, tile_instructions
from .layout import SCHEDULERS, WARPS, Layout
from .precision import Precision
from .steps import Step
from .warpgroup import WARPGROUP, has_warpgroups, strip_bytes

_LARGEST_CLUSTER = 8
_LONG_WAIT = 3  # steps
_FEWEST_PACKED_PAIRS = 800  # from which on, with few rows, packed weights make up for their launch

# Warpgroups pay from so many pairs of fragments on: for a fragment of rows, and for those of a scheduler.
_FEWEST_PAIRS, _FEWEST_PAIRS_IN_ALL = 48, 128
_VALUE_REGISTERS = 64  # the most that one value may take, beside a product and its sum
_SLOT_BYTES = 64 << 10  # the most for one batch of their weights


def _roomy_then_tight(*layouts: Layout) -> Iterator[Layout]:
    splits = (True, True), (True, False), (False, False)
    for layout, (weights, values), tight in product(layouts, splits, (False, True)):
        yield replace(layout, tight=tight, split_weights=weights, split_values=values)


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
        columns = min(WARPS, fragments_in(width))
        # Such code runs once, at the speed at which it is fetched. More warps with fewer rows each have half as much.
        short = [Layout(tall[0], columns, 1)] if any(step.column_ops for step in steps) else []
        return [*short, *(Layout(1, columns, row_fragments) for row_fragments in tall)]
    columns = ceil_div(fragments_in(width), 2)
    tallest = 8 if not precision.is_split and columns > WARPS // 2 else 4
    if row_op_inputs := max(len(step.row_op_inputs) for step in steps):  # which stay in registers as floats
        tallest = 4 // row_op_inputs
    heights = (n for n in (8, 4, 2, 1) if n <= tallest and 4 * fragments_in(rows) >= 3 * n * gpu.multiprocessors)
    return [Layout(1, columns, row_fragments, blocks_per_sm=WARPS // columns) for row_fragments in heights]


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
    return [*([Layout(tall, 2, 1)] if tall <= 5 else []), Layout(WARPS // columns, columns, 1)]


def plain_layouts(gpu: Gpu, precision: Precision, rows: int, steps: Sequence[Step]) -> Iterator[Layout]:
    """For a chain without weight gradients, the fastest first."""
    width = max(step.width for step in steps)
    if not has_few_rows(gpu, rows):
        yield from _roomy_then_tight(*_shallow(gpu, rows, steps)) if _waiting_values(steps) > 1 else ()
        columns = power_of_two(ceil_div(fragments_in(width), 4))
        most = 8 if precision.is_split else 12 if precision.type == "Tf32" else 16
        warp_rows = max(1, min(most // columns, ceil_div(fragments_in(rows), 2 * gpu.multiprocessors)))
        shapes = [(n, columns, 2, 0) for n in (warp_rows, min(warp_rows, WARPS // columns))]
        if columns == 1:
            shapes.append((warp_rows, 1, 1, 0))
        yield from _roomy_then_tight(*_resident(precision, steps, shapes), *_streamed(gpu, precision, rows, steps))
        return
    # With a scheduler for each fragment of the columns. Two thread blocks do not make up for their barriers.
    spread = next((x for x in _spread(gpu, rows, steps) if x.warp_columns <= SCHEDULERS), None)
    layouts = [*([spread] if spread and spread.cluster > 2 else []), *_streamed(gpu, precision, rows, steps)]
    if fragment_pairs(steps) >= _FEWEST_PACKED_PAIRS:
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
    pairs = fragment_pairs(steps)
    if not fills_warpgroups(gpu, rows, pairs) or 2 * pairs * precision.product_cycles < pointwise:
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
    return [Layout(1, min(own, WARPS), 1, cluster=n, latency_bound=True) for own, n in reversed(clusters.items())]


def looping_layouts(gpu: Gpu, rows: int, steps: Sequence[Step]) -> Iterator[Iterator[Layout]]:
    """For a chain that runs many turns on few rows, which pays for copying its weights.

    An estimate has to choose among these kinds. Of each, the fastest comes first.
    """
    tall = Layout(1, min(WARPS, fragments_in(max(step.width for step in steps))), 2, latency_bound=True)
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
