"""Which regions `fuse="auto"` leaves to Inductor. The limits come from benchmarks/suites/linear.py on an H100.

A layer must win even without its activation, since Inductor may fold that into the kernel that follows.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from fusion_backend.pattern import Gpu, Region, RowProgram, size_hint

from ..common.sizes import FRAGMENT, fragments_in
from ..rows import policy
from ..rows.pieces import in_pieces
from ..rows.plan import WEIGHTS_PER_LAUNCH
from ..rows.policy import FRAGMENTS_TO_FILL_GPU, LONG_SUM, Shapes, gradients_fit_registers
from ..rows.precision import PERIODIC_FUNCTIONS, PRECISIONS
from ..rows.steps import MAX_WIDTH, lower
from ..rows.wide import wide_tiling

_VECTOR_ROWS = 8  # with fewer, cuBLAS's float32 products are bound by memory alone
_MANY_ROWS = 1 << 20
_NARROW = 64
_LOSING_SHARE = 0.1  # of a wide network's weights
_MOST_WEIGHTS = 1 << 19  # of a layer in 16 bits, beyond which cuBLAS gains more than the fusion saves
_MOST_TRAINED_ROWS = 1 << 14  # in 16 bits, beyond which it does in training
_MOST_BRANCHING_ROWS = 1 << 13

_VECTOR = f"with fewer than {_VECTOR_ROWS} rows, cuBLAS is as fast"
_LARGE = "at this size and precision, cuBLAS is as fast"


class Work(NamedTuple):
    precision: str
    casts_weights: bool  # as under autocast, which costs Inductor a pass over them
    training: bool
    shapes: Shapes
    moved: int  # columns of the input and the outputs
    hidden: int  # columns of the other layers
    branching: str  # an activation whose branches slow the unrolled code of a chain, if there is one

    @property
    def is_float32(self) -> bool:
        return self.precision == "float32"


def slower(region: Region) -> str | None:
    program, rows = in_pieces(region.program).program, region.rows
    if not program.find("matmul"):
        return "with no linear layer next to it, Inductor makes as few kernels of it"
    work = _work(program, training=not region.requires_grad.isdisjoint(region.program.outputs))
    rule: Callable[[Work, int], str | None] = _obstacle
    if policy.widest(program) > MAX_WIDTH and (len(work.shapes) > 1 or program.find("sum")):
        rule = functools.partial(_wide_obstacle, Gpu.for_reports(region.device))
    if (reason := rule(work, size_hint(rows))) or isinstance(rows, int):
        return reason
    # The graph will serve any number of rows.
    loses = (n for n in (_VECTOR_ROWS, 2 * FRAGMENT, _MANY_ROWS) if rule(work, n))
    return next((f"the number of rows may change, and with {n} cuBLAS is as fast" for n in loses), None)


def _work(program: RowProgram, training: bool) -> Work:
    body, shapes = lower(program), policy.weight_shapes(program)
    casts = all(weight.dtype != program.factor_dtype for weight in policy.weights(program))
    layers = [step for step in body.steps if step.whole_rows]
    stored = sum(x.width for x in layers if x is layers[-1] or not {*x.results}.isdisjoint(body.outputs))
    called = {function for x in layers if x.width > _NARROW for function, _ in x.expression.statements}
    branching = (
        called & {"softplus", *(PERIODIC_FUNCTIONS if training else ())} if policy.widest(program) <= MAX_WIDTH else ()
    )
    moved, hidden = shapes[0][1] + stored, sum(x.width for x in layers) - stored
    work = Work(program.precision, casts, training, shapes, moved, hidden, min(branching, default=""))
    return work._replace(shapes=((2 * shapes[0][0], shapes[0][1]),)) if policy.is_gated_pair(program) else work


def _wide_obstacle(gpu: Gpu, work: Work, rows: int) -> str | None:
    """Each layer of a wide network is a launch. Nearly all weights must be in layers that would win by themselves."""
    losing = 0
    for outputs, inputs in work.shapes:
        reason = _obstacle(work._replace(shapes=((outputs, inputs),)), rows)
        if reason not in (None, _LARGE):
            return reason
        is_wide = wide_tiling(gpu, PRECISIONS[work.precision], rows, outputs, inputs, gpu.multiprocessors, 1)
        few = outputs * inputs <= _MOST_WEIGHTS and (rows <= _MOST_TRAINED_ROWS or not work.training)
        wins = work.is_float32 or (work.casts_weights and few)
        losing += outputs * inputs if reason and not (is_wide and wins) else 0
    return _LARGE if losing > _LOSING_SHARE * sum(m * n for m, n in work.shapes) else None


def _obstacle(work: Work, rows: int) -> str | None:
    if work.branching and rows > _MOST_BRANCHING_ROWS:
        return f"with this many rows, Inductor is faster at {work.branching} on layers wider than {_NARROW}"
    longest = LONG_SUM if work.is_float32 or work.casts_weights else LONG_SUM // 2
    for outputs, inputs in work.shapes:
        if inputs > longest and fragments_in(rows) * fragments_in(outputs) < FRAGMENTS_TO_FILL_GPU:
            return f"cuBLAS spreads a few sums of {inputs} terms over more of the GPU"
    return _layer_obstacle(work, rows) if len(work.shapes) == 1 else _chain_obstacle(work, rows)


def _layer_obstacle(work: Work, rows: int) -> str | None:
    ((outputs, inputs),) = work.shapes
    weights = outputs * inputs
    if work.precision in ("float32", "tf32") and rows < _VECTOR_ROWS and inputs > 256:
        return _VECTOR
    if work.is_float32:  # where cuBLAS uses no tensor cores
        wins = inputs >= 512 or outputs <= _NARROW or rows * outputs <= 1 << 19
    elif weights <= _NARROW**2:
        wins = rows <= 1 << 14
    elif work.casts_weights:
        wins = rows <= 32 or rows * weights <= 1 << 26
    elif work.precision == "tf32":
        wins = weights <= 1 << 20 and rows * weights <= 1 << 25
    else:
        wins = weights <= 1 << 16 and rows * weights <= 1 << 24
    return None if wins else _LARGE


def _chain_obstacle(work: Work, rows: int) -> str | None:
    first, *hidden, last = work.shapes[0][1], *(outputs for outputs, _ in work.shapes)
    weights = sum(outputs * inputs for outputs, inputs in work.shapes)
    # Smaller layers share one short launch, and larger ones each get the whole GPU.
    middling = WEIGHTS_PER_LAUNCH / 3 < weights / len(work.shapes) <= WEIGHTS_PER_LAUNCH
    if middling and rows < _VECTOR_ROWS and (work.is_float32 or (work.training and work.precision == "tf32")):
        return _VECTOR
    if work.training and len(hidden) > 1 and weights > 1 << 17:
        deep = weights > 1 << 18
        # A few tiles of rows keep only a few multiprocessors busy, and each of those reads all the weights.
        few_tiles = rows < 256 and (last == 1 or (rows > FRAGMENT and (deep or not work.is_float32)))
        if few_tiles or (deep and rows > 1 << 16):
            return _LARGE
    if work.is_float32:
        return None
    # Either cuBLAS's tiles are half empty, or most of what Inductor writes and reads stays on the chip.
    if max(first, *hidden, last) <= _NARROW or work.hidden >= work.moved:
        wins = not work.training or gradients_fit_registers(work.shapes) or rows <= 2048
    else:
        streams_slowly = work.precision != "tf32" and not work.casts_weights and max(*hidden, last) > 128
        wins = rows <= (FRAGMENT if streams_slowly else 256)
    return None if wins else _LARGE
