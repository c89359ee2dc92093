"""Estimates what the kernels of a row program ask of a multiprocessor. docs/cost.md explains the constants."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusion_backend.expression.tracing import lowered
from fusion_backend.pattern import Expression, Gpu, Work

from ..common.sizes import FRAGMENT, ceil_div, fragments_in
from .code_size import CACHED_INSTRUCTIONS, pointwise_instructions, tile_instructions
from .layout import SCHEDULERS, Layout
from .precision import Precision
from .steps import Step
from .tiling import Tiling
from .warpgroup import strip_bytes
from .wide import WideTiling

_BRANCHING = {"tan", "log1p", "div", "sqrt", "pow", "power"}
_BRANCH = 750.0  # the instructions that one of them is worth, for a fragment

# A chain's cycles. Those of a scheduler come first.
_PRODUCT, _PRODUCT_INSTRUCTION = 0.92, 2.9  # for each of a precision's `product_cycles` and `product_instructions`
_POINTWISE = 1.3  # for each instruction
_MOVED = 190.0  # for a fragment that is loaded or stored
_UNCACHED = 1.4  # what that grows by, for each time that the code exceeds the instruction cache, up to twice
_STEP = 620.0
_FETCHED = 3.5  # for each instruction of a step that moves columns, each time that its code comes from L2
_STAGED = 57.0  # for a fragment of resident weights
_STREAMED_CAST, _STREAMED_BYTE = 0.28, 0.009  # of other weights, for each tile. The first is for each of `cast_cycles`.
_TRANSPOSED = 1.3  # how much longer those take in a backward pass
_PACKED_SHARE = 0.5  # of that time, which packed weights take
_PARTIAL = 71.0  # for a fragment of a weight's gradient

# Those of warpgroups. Their products and their other instructions hardly overlap.
_PLANE = 8.0  # for each of a pair of fragments
_SPLIT_TERM = 25.0  # beside its cast, for a fragment of terms
_RING_BYTE = 0.028  # of weights from L2, which is a lower bound on a tile
_NARROW, _WIDE_RING = 128, 1.4  # how much longer a tile takes with weights from L2, if a step has more columns
_MISSED, _HELD_INSTRUCTIONS = 12.0, 8000  # for each instruction beyond so many

# The cycles of a warp in a loop over few rows.
_ALONE = 2.1  # for each instruction, and for each of a precision's cycles
_CROWDED = 1.45  # how much longer all takes beside a second warp on its scheduler
_PACKED, _UNPACKED = 130.0, 400.0  # for a fragment of weights from L2
_LOOP_STEP = 120.0
_BARRIER = 120.0, 520.0  # in a thread block, and in a cluster
_TWINS_TERMS = 1.2  # the fragments of terms that take as long as adding up the twins' sums

# The cycles of a thread block in a grouped GEMM.
_TILED = 1.5  # for each cycle of the model that ranks tilings
_TILED_POINTWISE = 1.5
_WIDE_PRODUCT = {
    "Split<float>": 12.9,
    "Split<__nv_bfloat16>": 8.6,
    "Tf32": 13.0,
    "half": 2.9,
}  # for a pair of fragments
_WIDE_LEFT, _WIDE_RIGHT = 7.4, 2.0  # for each of `cast_instructions`, on a fragment of each factor
_SPLIT_LEFT = 3.5  # beside a streamed factor, whose longer batches hide more of it
_WIDE_START = 6700.0
_WIDE_POINTWISE = 0.5
_ROUND = 1100.0  # of requests to memory
_PROBLEM = 240.0


class ChainSizes(NamedTuple):
    """In fragments, apart from the bytes."""

    depths: Sequence[int]  # of each step's sums
    weight_bytes: int
    gradients: int  # of the weights
    moved: float  # along a row, between the chip and memory


class Block(NamedTuple):
    cycles: float
    pairs: float = 0.0  # of fragments, that it multiplies
    turnover: float = 0.0  # further cycles, if it has to wait for an earlier one to end


def work_of(precision: Precision, cycles: float, pairs: float) -> Work:
    return Work(cycles, *(count * pairs * FRAGMENT**3 for count in precision.products))


def chain_work(
    gpu: Gpu, precision: Precision, layout: Layout, rows: int, steps: Sequence[Step], its: ChainSizes
) -> Work:
    tiles = ceil_div(ceil_div(rows, layout.tile_rows), gpu.multiprocessors)
    down, widths = tiles * layout.tile_rows // FRAGMENT, [fragments_in(step.width) for step in steps]
    weights = sum(width * depth for width, depth in zip(widths, its.depths, strict=True))
    pairs = down * (weights + its.gradients)

    pointwise = sum(width * _pointwise([step]) for width, step in zip(widths, steps, strict=True))
    uncached = min(2, max(0, tile_instructions(layout, precision, steps) / CACHED_INSTRUCTIONS - 1))
    issued = pairs * (_PRODUCT * precision.product_cycles + _PRODUCT_INSTRUCTION * precision.product_instructions)
    issued += down * (_POINTWISE * pointwise + _MOVED * its.moved * (1 + _UNCACHED * uncached))

    streamed = tiles * (_STREAMED_CAST * weights * precision.cast_cycles + _STREAMED_BYTE * its.weight_bytes)
    is_backward = any(product.transposed for step in steps for product in step.products)
    streamed *= _PACKED_SHARE if layout.packed else _TRANSPOSED**is_backward
    schedulers = layout.cluster * min(SCHEDULERS, layout.warps - layout.staging_warps)
    cycles = issued / schedulers + ceil_div(tiles, layout.blocks_per_sm) * _STEP * len(steps)
    cycles += _PARTIAL * its.gradients + (_STAGED * weights if layout.resident else streamed) / layout.cluster
    moving = tile_instructions(layout, precision, [step for step in steps if step.column_ops and not step.products])
    return work_of(precision, cycles + _FETCHED * moving * (tiles if uncached else 1), pairs / layout.cluster)


def warpgroup_work(
    gpu: Gpu, precision: Precision, layout: Layout, rows: int, steps: Sequence[Step], its: ChainSizes
) -> Work:
    tiles, (tf32, half) = ceil_div(ceil_div(rows, layout.tile_rows), gpu.multiprocessors), precision.products
    weights = sum(layout.owners * layout.share(x.width) * depth for x, depth in zip(steps, its.depths, strict=True))
    casts = sum(its.depths) * layout.owners * (precision.cast_instructions + _SPLIT_TERM * precision.is_split)
    pointwise = sum(fragments_in(step.width) * _pointwise([step]) for step in steps)
    issued = weights * _PLANE * (2 * tf32 + half) + casts + _POINTWISE * pointwise + _MOVED * its.moved
    tile = issued * layout.warp_rows / SCHEDULERS + _STEP * len(steps) * (layout.owners > 1)
    tile += _MISSED * max(0, tile_instructions(layout, precision, steps) - _HELD_INSTRUCTIONS)
    if layout.resident:
        cycles = tiles * tile + _STAGED * weights
    else:
        tile = max(tile, _RING_BYTE * strip_bytes(precision, weights))
        cycles = tiles * tile * _WIDE_RING ** any(x.width > _NARROW for x in steps if x.products) + 2 * _ROUND
    return work_of(precision, cycles, tiles * layout.warp_rows * weights)


def loop_work(
    once: Work,
    precision: Precision,
    layout: Layout,
    steps: Sequence[Step],
    depths: Sequence[int],
    turns: int,
    barriers: int,
) -> Work:
    """For a chain whose steps take that work `once`, with so many barriers. With few rows, its busiest warp counts."""
    weights = sum(fragments_in(step.width) * depth for step, depth in zip(steps, depths, strict=True))
    staging = _STAGED * weights / layout.cluster * layout.resident
    turn = once.cycles - staging
    if layout.latency_bound:
        is_cast = (layout.resident or layout.packed) and (layout.split_weights or not precision.is_split)
        casts = (not is_cast) + (precision.is_split and not layout.split_values) * layout.row_fragments
        term = _ALONE * (layout.row_fragments * precision.product_cycles + casts * precision.cast_cycles)
        term += 0 if layout.resident else _PACKED if layout.packed else _UNPACKED
        turn = (barriers + 2 * sum(len(step.row_op_inputs) for step in steps)) * _BARRIER[layout.cluster > 1]
        for step, depth in zip(steps, depths, strict=True):
            terms = depth / layout.twins + _TWINS_TERMS if layout.shares_terms(depth) else depth
            pointwise = _ALONE * pointwise_instructions(step) + _BRANCH * _branches(step.expression)
            own = terms * term + layout.row_fragments * pointwise + _LOOP_STEP
            warps = min(layout.warp_columns, fragments_in(step.width)) * layout.twins
            turn += own * layout.share(step.width) * (_CROWDED if warps > SCHEDULERS else 1)
    return Work(staging + turns * turn, turns * once.tf32_products, turns * once.half_products)


def tiled_block(precision: Precision, tiling: Tiling, depth: int, itemsize: int, epilogue: Sequence[Step]) -> Block:
    results = tiling.down * tiling.across * tiling.warp_rows * tiling.warp_columns
    cycles = _TILED * tiling.sum_cycles(precision, depth, itemsize) + _TILED_POINTWISE * results * _pointwise(epilogue)
    return Block(cycles, results * fragments_in(depth) / tiling.splits, tiling.end_cycles)


def wide_block(tiling: WideTiling, depth: int, epilogue: Sequence[Step]) -> Block:
    precision, terms, results = tiling.precision, fragments_in(depth) / tiling.splits, tiling.down * tiling.across
    product = _WIDE_PRODUCT["half" if precision.is_half else precision.type]
    left = _SPLIT_LEFT if tiling.streamed and precision.is_split else _WIDE_LEFT
    casts = precision.cast_instructions * (left + _WIDE_RIGHT * tiling.across * (not tiling.streamed))
    ends = _WIDE_START + results * _WIDE_POINTWISE * _pointwise(epilogue)
    return Block(terms * (results * product + casts) + ends, results * terms)


def waiting_block(rounds: int) -> Block:
    """For one that only waits for memory, that many times."""
    return Block(_ROUND * rounds)


def gemm_work(gpu: Gpu, precision: Precision, problems: Sequence[tuple[int, Block]]) -> Work:
    """For so many thread blocks of each kind. Those that multiply have a multiprocessor to themselves."""
    multiplying = [(count, block) for count, block in problems if block.pairs]
    blocks, longest = sum(count for count, _ in multiplying), max(block.cycles for count, block in problems if count)
    waves = ceil_div(blocks, gpu.multiprocessors)
    mean = Block(*(sum(count * x[i] for count, x in multiplying) / max(1, blocks) for i in range(len(Block._fields))))
    cycles, pairs = waves * mean.cycles + max(0, waves - 1) * mean.turnover, waves * mean.pairs
    return work_of(precision, max(cycles, longest) + _PROBLEM * len(problems), pairs)


def _pointwise(steps: Iterable[Step]) -> float:
    """The instructions for one fragment of each."""
    return sum(pointwise_instructions(step) + _BRANCH * _branches(step.expression) for step in steps)


@functools.lru_cache(maxsize=1024)
def _branches(expression: Expression) -> int:
    """The calls that have a slow path. The compiler overlaps nothing across those."""
    return sum(function in _BRANCHING for function, _ in lowered(expression).statements)
