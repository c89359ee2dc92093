"""Estimates what the family's kernels ask of a multiprocessor. docs/cost.md says how the constants are fitted."""

from collections.abc import Sequence

from fusion_backend.pattern import Gpu, Work

from ..common.sizes import FRAGMENT, WARP, ceil_div, fragments_in
from ..rows.precision import Precision
from ..rows.work import work_of
from .stack import Stack
from .stack_layout import WARPS, Layout

# An encoder's cycles, for each of a precision's `product_instructions` or `cast_instructions`.
_PRODUCT, _STREAMED = 2.0, 0.31
_SUBLAYER, _SUBLAYER_ROWS = 3600.0, 310.0  # for each, and for each fragment of a tile in each
_BACKWARD = 1.8
_ROTATION = 600.0  # for each pair that a lane takes. It is set by hand, as if each waited for its tables from L2.

# Of a warp that takes its factors from global memory, for each of a precision's `product_cycles`.
_WARP_PAIR, _WARP_START = 6.4, 3100.0
_WARPS_AT_ONCE = 8

_NORM_START, _NORM_COLUMN = 1200.0, 2.6


def encoder_work(
    gpu: Gpu, stack: Stack, layout: Layout, blocks: int, width: int, mixed: Sequence[int], backward: bool
) -> Work:
    columns = sum((kind.parts + 1) * fragments_in(n) for kind, n in zip(stack.sublayers, mixed, strict=True))
    weights, precision = fragments_in(width) * columns / layout.cluster, layout.precision
    products = weights * (
        _PRODUCT * layout.row_fragments * precision.product_instructions + _STREAMED * precision.cast_instructions
    )
    rest = len(stack.sublayers) * (_SUBLAYER + _SUBLAYER_ROWS * layout.row_fragments * fragments_in(width))
    if (heads := stack.sublayers[0].heads) and heads.rotation:
        group_fragments = fragments_in(stack.tokens)
        tasks = ceil_div(layout.chunks[0] * layout.row_fragments // group_fragments, WARPS)
        rounds = tasks * ceil_div(heads.number, layout.chunks[0] * layout.cluster)
        rest += _ROTATION * rounds * ceil_div(group_fragments * FRAGMENT * heads.rotation.pairs, WARP)
    layers = ceil_div(blocks, gpu.multiprocessors) * stack.layers
    return work_of(precision, layers * (products + rest) * _BACKWARD**backward, layers * weights * layout.row_fragments)


def warps_work(gpu: Gpu, precision: Precision, warps: int, pairs: int) -> Work:
    """For warps that each multiply that many pairs of fragments by themselves."""
    share = warps / gpu.multiprocessors
    cycles = max(1, share / _WARPS_AT_ONCE) * (_WARP_START + _WARP_PAIR * pairs * precision.product_cycles)
    return work_of(precision, cycles, share * pairs)


def norm_work(width: int) -> Work:
    """The wait for one row. With many, memory decides."""
    return Work(_NORM_START + _NORM_COLUMN * width)
