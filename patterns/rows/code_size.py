"""Estimates how many instructions a chain's code has."""

from collections.abc import Sequence
from dataclasses import replace

from fusion_backend.pattern import Expression

from ..common.sizes import ceil_div, fragments_in
from .layout import Layout
from .precision import Precision
from .steps import Step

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


def expression_instructions(expression: Expression) -> float:
    """An estimate, for one fragment."""
    return 8 * sum(_FUNCTION_INSTRUCTIONS.get(function, 12) for function, _ in expression.statements)


def pointwise_instructions(step: Step) -> float:
    """An estimate, for one fragment of its results."""
    column_ops = _COLUMN_INSTRUCTIONS * sum(op.reads for op in step.column_ops)
    lookup = step.lookup.instructions if step.lookup else 0
    return expression_instructions(step.expression) + _NORM_INSTRUCTIONS * len(step.row_op_inputs) + column_ops + lookup


def _depth(step: Step) -> int:
    """In fragments. A transposed product does not say how deep it is, so its weight is taken to be square."""
    return sum(fragments_in(step.width if x.transposed else x.stop - x.start) for x in step.products)


def fragment_pairs(steps: Sequence[Step]) -> int:
    """Those that are multiplied for one fragment of rows."""
    return sum(fragments_in(step.width) * _depth(step) for step in steps)


def is_outlined(layout: Layout, step: Step) -> bool:
    """Whether its expression is called. With few fragments in a warp, that would save little code."""
    has_many = layout.row_fragments * layout.share(step.width) >= 4
    may_be_called = layout.short and has_many and not step.column_ops
    return may_be_called and expression_instructions(step.expression) >= _LONG_EXPRESSION


def _instructions(layout: Layout, precision: Precision, step: Step) -> int:
    """An estimate of the step's code."""
    fragment = len(step.results) * precision.cast_instructions + pointwise_instructions(step)
    depth, batches = _depth(step), 0
    if is_outlined(layout, step):
        fragment += _CALL_INSTRUCTIONS - expression_instructions(step.expression)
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
