"""Estimates what the family's kernels ask of a multiprocessor. docs/cost.md says how the constants are fitted."""

import math

from fusion_backend.pattern import Gpu, Work

from .layout import Layout
from .stage import Stage

_PASS_START, _FINISH = 2700.0, 2200.0  # cycles
# For each element that is read, and for each function of it.
_ELEMENT = {"moments": 0.12, "forward": 0.14, "group": 0.09, "backward": 0.33}
_FUNCTION = 0.023
_TURNED = 0.13  # more, where a tensor is not channels-last
_GROUPED = 0.6  # for each that the group kernel holds


def pass_work(gpu: Gpu, kind: str, its: Layout, stage: Stage, turns: bool = False) -> Work:
    cells = its.segments * its.segment_cells * its.chunk_channels * its.chunks
    functions = len(stage.before.statements) * (1 + (kind == "backward"))
    each = _ELEMENT[kind] + _FUNCTION * functions + _TURNED * turns
    pixels = math.prod(stage.window if kind == "forward" and stage.slides else its.cell)
    cycles = cells * (pixels * each + _GROUPED * (kind == "group"))
    return Work(_PASS_START + cycles / min(gpu.multiprocessors, its.blocks))


def finish_work() -> Work:
    """For a kernel that adds up the partial sums."""
    return Work(_FINISH)
